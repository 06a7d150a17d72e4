"""`nodes` and `join`."""

import hashlib
import os
import re
import signal
import socket
import threading
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from rlctl.cli.options import Cpus, Devices, address, devices_named, token_in
from rlctl.cli.output import Json, say, say_json, say_table, tell
from rlctl.client.connection import connect
from rlctl.errors import BadInput, RlctlError
from rlctl.rpc import protocol
from rlctl.system import daemon_settings, locks, machine
from rlctl.system.files import private_folder
from rlctl.system.paths import Home
from rlctl.system.ray_node import NAME_LABEL, RayNode
from rlctl.system.warm import servers

nodes = App(name="nodes", help="Show the nodes with their devices, use and health, or drain one.")
NodeName = Annotated[str, Parameter(help="As `rlctl nodes` shows it.")]


@nodes.default
def list_nodes(*, json: Json = False) -> None:
    with connect() as client:
        found = client.ask(protocol.ListNodes())
    if json:
        say_json(found)
        return
    say_table(
        ("NODE", "ADDRESS", "STATE", "CORES", "GPUS", "NPUS", "FAULTS", "RUNS"),
        (
            (
                *(node.name, node.address, node.state),
                *(
                    f"{used}/{total}" if total else "-"
                    for used, total in zip(node.used.counts, node.total.counts, strict=True)
                ),
                *(node.faults, " ".join(node.runs)),
            )
            for node in found
        ),
    )


@nodes.command
def drain(node: NodeName, /) -> None:
    """Start nothing more on a node. Its runs save a checkpoint, and queue for other nodes."""
    with connect() as client:
        client.ask(protocol.Drain(node))
    say(f"{node} is drained. It is empty once `rlctl nodes` shows no runs on it.")


@nodes.command
def undrain(node: NodeName, /) -> None:
    """Use a node again, and forget its faults."""
    with connect() as client:
        client.ask(protocol.Drain(node, undo=True))
    say(f"{node} takes runs again.")


def join(
    head: Annotated[str, Parameter(help="HOST[:PORT], as given to `daemon start --head`.")],
    /,
    *,
    token_file: Annotated[Path, Parameter(help="A copy of ray/token from the daemon's home.")],
    name: Annotated[str | None, Parameter(help="By default, the host's name.")] = None,
    cpus: Cpus = None,
    devices: Devices = None,
) -> None:
    """Make this machine a node until Ctrl-C or SIGTERM. If the head is lost, join again when it is back."""
    head, name = (
        address("join", head, daemon_settings.RAY_PORT),
        name or socket.gethostname()[:63].strip(".-_"),
    )
    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", name, re.ASCII):
        raise BadInput(
            "--name", f"{name!r:.80} is no name for a node", "Use up to 63 letters, digits and ._-"
        )
    token = token_in(token_file)
    offered = machine.find_devices() if devices is None else devices_named(devices)
    # Not in the user's home, which all nodes may share. The same node finds what a killed `join` left.
    digest = hashlib.sha256(f"{os.getuid()} {head} {name}".encode()).hexdigest()[:16]
    home = Home(private_folder(Path("/tmp") / f"rlctl-{digest}"))
    if locks.try_lock(home.lock) is None:
        raise BadInput("join", f"this machine has joined as {name} already", "End that `rlctl join` first.")
    node, leaving, joined = RayNode(home, head=False), threading.Event(), False
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: leaving.set())
    options = {"address": head, "labels": f"{NAME_LABEL}={name}"}
    try:
        while own_address := _wait_for(head, leaving):
            try:
                node.start(
                    own_address, token, machine.count_cpus() if cpus is None else cpus, offered, options
                )
            except RlctlError as error:
                if not joined:
                    raise RlctlError(
                        error.place, error.cause, f"Check the token, and Ray's version. {error.fix}"
                    ) from None
                tell(f"{error}")
                continue
            joined = True
            tell(f"Joined {head} as {name} ({own_address}).")
            while node.is_running() and not leaving.wait(0.5):
                pass
            node.stop()
    finally:
        node.stop()
        servers.stop(home.sockets())


def _wait_for(head: str, leaving: threading.Event) -> str:
    """The address from which this machine reaches the head; empty if it is to leave instead."""
    told = False
    while not leaving.is_set():
        try:
            with socket.create_connection(daemon_settings.split(head), timeout=3) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            if not told:
                tell(f"Waiting for the head at {head} ({error}).")
            told = not leaving.wait(1)
    return ""
