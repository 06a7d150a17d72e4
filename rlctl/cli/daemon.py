"""The `daemon` command, with `start`, `stop` and `status`."""

import contextlib
import math
import os
import socket
import sys
import time
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import App, Parameter, validators

from rlctl.cli.arguments import Json
from rlctl.cli.machine_options import Cpus, Devices, parse_address, parse_devices, resolve_token_file
from rlctl.cli.output import echo, echo_err, print_fields, print_json
from rlctl.client.connection import Client, destination, ensure_daemon, is_running
from rlctl.errors import BadInput, Unreachable
from rlctl.rpc import protocol
from rlctl.rpc.keys import Key
from rlctl.system import daemon_settings
from rlctl.system.environment import Environment, inherited, python
from rlctl.system.paths import Home
from rlctl.system.warm.servers import warm_up

daemon = App(name="daemon", help="Start, stop or query the daemon. Other commands start it on demand.")


@daemon.command
def start(
    *,
    cpus: Cpus = None,
    devices: Devices = None,
    head: str | None = None,
    ray: str | None = None,
    token_file: Path | None = None,
    listen: str | None = None,
    prometheus: str | None = None,
    runs: str | None = None,
    keep_days: Annotated[float | None, Parameter(validator=validators.Number(gt=0, lte=1e6))] = None,
    keep_gib: Annotated[float | None, Parameter(validator=validators.Number(gt=0, lte=1e9))] = None,
    foreground: bool = False,
    json: Json = False,
) -> None:
    """Start the daemon. Options are saved for later starts. An empty value, as in --listen '', clears one.

    Parameters
    ----------
    head
        HOST[:PORT] of this machine at which other nodes can join, with `rlctl join`.
    ray
        HOST[:PORT] of an existing Ray cluster to use. This machine must be one of its nodes.
    token_file
        That cluster's token, if it needs one.
    listen
        HOST[:PORT] for remote clients, who need a key: see `rlctl keys`. The next port is used too.
    prometheus
        [HOST:]PORT for Prometheus to scrape, without authentication. The default host is 127.0.0.1.
    runs
        Where run folders go. With several nodes it must be on shared storage.
    keep_days
        How long samples and logs are kept. Initially 30.
    keep_gib
        The disk space that all runs' samples and logs may take. Initially 20.
    foreground
        Stay attached and log to stderr, for systemd or Slurm.
    """
    if head and ray:
        raise BadInput("--ray", "--head is given too", "Keep one of the two.")
    if head or ray:
        head, ray = head or "", ray or ""  # choosing one clears the other
    token = None if ray is None else ""  # a saved token belongs to the previous --ray
    choices = {
        "cpus": cpus,
        **({} if devices is None else msgspec.structs.asdict(parse_devices(devices))),
        "head": head and _head_address(parse_address("--head", head, daemon_settings.RAY_PORT)),
        "ray": ray and parse_address("--ray", ray, daemon_settings.RAY_PORT),
        "token_file": str(resolve_token_file(token_file)) if token_file else token,
        "listen": listen and parse_address("--listen", listen, daemon_settings.CLIENT_PORT),
        "prometheus": prometheus and _prometheus_address(prometheus),
        "runs": runs and str(Path(runs).expanduser().resolve()),
        "keep_days": keep_days,
        "keep_gib": keep_gib,
    }
    home = Home.current()
    arguments = []
    if given := {name: value for name, value in choices.items() if value is not None}:
        chosen = msgspec.structs.replace(daemon_settings.Settings.read(home.settings), **given)
        if chosen.ray and (cpus is not None or devices is not None):
            raise BadInput("--ray", "that cluster sets its own resources", "Leave out --cpus and --devices.")
        if not all(map(math.isfinite, (chosen.keep_days, chosen.keep_gib))):
            raise BadInput("--keep-days, --keep-gib", "they must be finite", "Give a positive number.")
        arguments = ["--settings", msgspec.json.encode(chosen).decode()]
    if is_running(home) and (arguments or foreground):
        raise BadInput("daemon", "one is already running", "Run `rlctl daemon stop` first.")
    warm_up(home.sockets(), Environment.capture({}, ()))
    if foreground:
        os.execve(sys.executable, python("rlctl.daemon", *arguments), inherited("*"))
    ensure_daemon(home, arguments)
    _show_status(home, json)


def _head_address(given: str) -> str:
    """Resolve `--head` to a numeric address of this machine, as Ray requires."""
    host, port = daemon_settings.split(given)
    try:
        host = socket.gethostbyname(host)
        with socket.socket() as probe:
            probe.bind((host, 0))
    except OSError as error:
        raise BadInput("--head", f"{host} is not this machine ({error})", "Give a local address.") from None
    if host == "0.0.0.0" or port in daemon_settings.RAY_WORKER_PORTS:
        fix = "Give one address, and no port from 10002 to 19999."
        raise BadInput("--head", f"Ray cannot use {given}", fix)
    return f"{host}:{port}"


def _prometheus_address(given: str) -> str:
    """Return [HOST:]PORT as HOST:PORT."""
    host, _, port = given.rpartition(":")
    if not port.isdecimal():
        raise BadInput("--prometheus", f"{given!r:.80} has no port", "Give PORT, or HOST:PORT.")
    return parse_address("--prometheus", f"{host or '127.0.0.1'}:{port}", int(port[:5]))


@daemon.command
def stop(
    *, all: bool = False, grace_seconds: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 120
) -> None:
    """Stop the daemon. Its runs continue, and the next daemon adopts them.

    Parameters
    ----------
    all
        Also pause the runs and stop Ray and the warm processes, so that no process is left.
    grace_seconds
        With --all, how long a run may take to finish its step and save, before it is killed.
    """
    if key := Key.current():
        with Client(key) as client:
            client.ask(protocol.Stop(all, grace_seconds))
        echo(f"The daemon at {key.address} is stopping.")
        return
    home = Home.current()
    if not is_running(home) and not (all and home.database.exists()):
        echo_err("No daemon is running.")
        return
    ensure_daemon(home, ["--drain"])  # runs and Ray may have outlived the last daemon
    with Client(home) as client:
        pid = client.ask(protocol.GetStatus()).pid
        client.ask(protocol.Stop(all, grace_seconds))

    import psutil

    from rlctl.system.processes import is_alive

    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while is_alive(process):
            time.sleep(0.05)
    echo("Stopped the daemon, its runs and Ray." if all else "Stopped the daemon. Its runs continue.")


@daemon.command
def status(*, json: Json = False) -> None:
    """Show the daemon's process and free resources. The exit status is 3 if no daemon is running."""
    _show_status(destination(), json)


def _show_status(where: Home | Key, json: bool) -> None:
    if isinstance(where, Home) and not is_running(where):
        raise Unreachable("daemon", f"none is running for {where.root}", "Run `rlctl daemon start`.")
    with Client(where) as client:
        report = client.ask(protocol.GetStatus())
    if json:
        print_json(report)
        return
    print_fields(
        [
            ("daemon", f"rlctl {report.version}, pid {report.pid}"),
            ("home", report.home),
            ("you", f"{report.you}, {report.role}"),
            ("CPU cores", f"{report.free.cpus} of {report.capacity.cpus} free"),
            ("GPUs", f"{report.free.gpus} of {report.capacity.gpus} free"),
            ("NPUs", report.capacity.npus and f"{report.free.npus} of {report.capacity.npus} free"),
            ("Ray", "running" if report.ray_running else "not running now"),
        ]
    )
