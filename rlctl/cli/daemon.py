"""`daemon start`, `stop` and `status`."""

import contextlib
import os
import sys
import time
from typing import Annotated

from cyclopts import App, Parameter, validators

from rlctl import machine, protocol
from rlctl.cli.output import Json, say, say_fields, say_json, tell
from rlctl.client import Client, ensure_daemon, is_running
from rlctl.environment import inherited, python
from rlctl.errors import BadInput, Unreachable
from rlctl.paths import Home

daemon = App(name="daemon", help="Start, stop or ask after the daemon. Other commands start it on demand.")


@daemon.command
def start(
    *,
    cpus: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=4096))] = None,
    devices: str | None = None,
    foreground: bool = False,
    json: Json = False,
) -> None:
    """Start the daemon.

    Parameters
    ----------
    cpus
        The cores that runs may use. At first, all; a choice is remembered.
    devices
        The GPUs that runs may use, as in 0,1. At first, all that are visible; a choice is remembered.
    foreground
        Stay attached and log to stderr, for systemd or Slurm.
    """
    home, arguments = Home.current(), [f"--cpus={cpus}"] if cpus else []
    if devices is not None:
        present, wanted = machine.find_gpus(), [name.strip() for name in devices.split(",") if name.strip()]
        if missing := [name for name in wanted if name not in present]:
            raise BadInput(
                "--devices", f"there is no GPU {missing[0]}", f"Visible: {', '.join(present) or 'none'}."
            )
        arguments.append(f"--devices={','.join(dict.fromkeys(wanted))}")
    if is_running(home) and (arguments or foreground):
        raise BadInput("daemon", "one is already running", "Run `rlctl daemon stop --all` first.")
    if foreground:
        os.execve(sys.executable, python("rlctl.daemon", *arguments), inherited("*"))
    ensure_daemon(home, arguments)
    status(json=json)


@daemon.command
def stop(
    *, all: bool = False, grace_seconds: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 120
) -> None:
    """Stop the daemon. Its runs go on, and the next daemon adopts them.

    Parameters
    ----------
    all
        Also pause the runs and stop Ray, so that no process is left.
    grace_seconds
        With --all, how long a run may take to finish its step and save, before it is killed.
    """
    home = Home.current()
    if not is_running(home) and not (all and home.database.exists()):
        tell("No daemon is running.")
        return
    ensure_daemon(home, ["--drain"])  # runs and Ray may have outlived the last one
    with Client(home) as client:
        pid = client.ask(protocol.GetStatus()).pid
        client.ask(protocol.Stop(all, grace_seconds))

    import psutil

    from rlctl.processes import is_alive

    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while is_alive(process):
            time.sleep(0.05)
    say("Stopped the daemon, its runs and Ray." if all else "Stopped the daemon. Its runs go on.")


@daemon.command
def status(*, json: Json = False) -> None:
    """Show the daemon's process and what it has free. The exit status is 3 if none runs."""
    home = Home.current()
    if not is_running(home):
        raise Unreachable("daemon", f"none is running for {home.root}", "Run `rlctl daemon start`.")
    with Client(home) as client:
        found = client.ask(protocol.GetStatus())
    if json:
        say_json(found)
        return
    say_fields(
        [
            ("daemon", f"rlctl {found.version}, pid {found.pid}"),
            ("home", found.home),
            ("CPU cores", f"{found.free.cpus} of {found.capacity.cpus} free"),
            ("GPUs", f"{found.free.gpus} of {found.capacity.gpus} free"),
            ("Ray", "running" if found.ray_running else "starts with the first run"),
        ]
    )
