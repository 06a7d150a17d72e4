"""The commands that list, drain and add nodes: `nodes` and `join`."""

import hashlib
import os
import re
import signal
import socket
import threading
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from rlctl.cli.arguments import Json
from rlctl.cli.machine_options import Cpus, Devices, parse_address, parse_devices, resolve_token_file
from rlctl.cli.output import echo, echo_err, print_json, print_table
from rlctl.client.connection import connect
from rlctl.errors import BadInput, RlctlError
from rlctl.rpc import protocol
from rlctl.system import daemon_settings, locks, machine
from rlctl.system.files import private_folder
from rlctl.system.paths import Home
from rlctl.system.ray_node import NAME_LABEL, RayNode
from rlctl.system.warm import servers

nodes = App(name="nodes", help="Show the nodes with their devices, usage and health, or drain a node.")
NodeName = Annotated[str, Parameter(help="A node's name, as `rlctl nodes` shows it.")]


@nodes.default
def list_nodes(*, json: Json = False) -> None:
    with connect() as client:
        reports = client.ask(protocol.ListNodes())
    if json:
        print_json(reports)
        return
    rows = []
    for node in reports:
        counts = zip(node.used.counts, node.total.counts, strict=True)
        usage = [f"{used}/{total}" if total else "-" for used, total in counts]
        rows.append((node.name, node.address, node.state, *usage, node.faults, " ".join(node.runs)))
    print_table(("NODE", "ADDRESS", "STATE", "CORES", "GPUS", "NPUS", "FAULTS", "RUNS"), rows)


@nodes.command
def drain(node: NodeName, /) -> None:
    """Stop scheduling on a node. Its runs save a checkpoint, and queue for other nodes."""
    with connect() as client:
        client.ask(protocol.Drain(node))
    echo(f"{node} is drained. It is empty once `rlctl nodes` shows no runs on it.")


@nodes.command
def undrain(node: NodeName, /) -> None:
    """Schedule runs on a node again, and reset its fault count."""
    with connect() as client:
        client.ask(protocol.Drain(node, undo=True))
    echo(f"{node} takes runs again.")


def join(
    head: Annotated[str, Parameter(help="HOST[:PORT], as given to `daemon start --head`.")],
    /,
    *,
    token_file: Annotated[Path, Parameter(help="A copy of ray/token from the daemon's home.")],
    name: Annotated[str | None, Parameter(help="By default, the host's name.")] = None,
    cpus: Cpus = None,
    devices: Devices = None,
) -> None:
    """Add this machine as a node until Ctrl-C or SIGTERM. It rejoins when a lost head comes back."""
    head = parse_address("join", head, daemon_settings.RAY_PORT)
    name = name or socket.gethostname()[:63].strip(".-_")
    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", name, re.ASCII):
        raise BadInput("--name", f"{name!r:.80} is not a node name", "Use up to 63 letters, digits and ._-")
    token = resolve_token_file(token_file)
    offered = machine.find_devices() if devices is None else parse_devices(devices)
    # All nodes may share the user's home, so use /tmp. A fixed name lets a node find what a killed join left.
    digest = hashlib.sha256(f"{os.getuid()} {head} {name}".encode()).hexdigest()[:16]
    home = Home(private_folder(Path("/tmp") / f"rlctl-{digest}"))
    if locks.try_lock(home.lock) is None:
        raise BadInput("join", f"this machine has joined as {name} already", "End that `rlctl join` first.")
    node = RayNode(home, head=False)
    leaving = threading.Event()
    joined = False
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: leaving.set())
    options = {"address": head, "labels": f"{NAME_LABEL}={name}"}
    try:
        while True:
            address = _wait_for_head(head, leaving)
            if not address:
                break
            try:
                node.start(address, token, machine.count_cpus() if cpus is None else cpus, offered, options)
            except RlctlError as error:
                if not joined:
                    fix = f"Check the token, and Ray's version. {error.fix}"
                    raise RlctlError(error.place, error.cause, fix) from None
                echo_err(str(error))
                continue
            joined = True
            echo_err(f"Joined {head} as {name} ({address}).")
            while node.is_running() and not leaving.wait(0.5):
                pass
            node.stop()
    finally:
        node.stop()
        servers.stop(home.sockets())


def _wait_for_head(head: str, leaving: threading.Event) -> str:
    """Return the local address from which the head is reachable, or an empty string on shutdown."""
    announced = False
    while not leaving.is_set():
        try:
            with socket.create_connection(daemon_settings.split(head), timeout=3) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            if not announced:
                echo_err(f"Waiting for the head at {head} ({error}).")
            announced = True
            leaving.wait(1)
    return ""
