"""`keys`: who may reach the daemon over TCP."""

import socket
from pathlib import Path
from typing import Annotated

import msgspec
import zmq
from cyclopts import App, Parameter, validators

from rlctl.cli import options
from rlctl.cli.output import Json, say, say_json, say_table, tell
from rlctl.client.connection import connect
from rlctl.errors import BadInput
from rlctl.rpc import protocol, reports
from rlctl.rpc.keys import Key
from rlctl.system import daemon_settings

keys = App(name="keys", help="List, add or remove the keys of remote clients.")


@keys.command
def add(
    name: str,
    /,
    *,
    role: reports.Role = "viewer",
    max_devices: Annotated[int | None, Parameter(validator=validators.Number(gte=0))] = None,
    file: Path | None = None,
    address: str | None = None,
) -> None:
    """Put someone on the list, and write the key file to give them. They set RLCTL_KEY to its path.

    Parameters
    ----------
    name
        Their runs belong to this name.
    role
        A viewer only reads. A user also submits, which is the right to run code as the daemon's user, and
        steers their own runs. An admin can do everything.
    max_devices
        The most devices that their runs hold at once.
    file
        By default NAME.key.
    address
        HOST[:PORT] at which they reach the daemon, if not where it listens.
    """
    public, secret = (key.decode() for key in zmq.curve_keypair())
    try:
        member = msgspec.convert(
            {"name": name, "role": role, "public": public, "max_devices": max_devices}, protocol.Member
        )
    except msgspec.ValidationError:
        raise BadInput(
            name[:80], "this name, or cap, is not allowed", "Use up to 64 letters, digits and ._@+-"
        ) from None
    file = file or Path(f"{name}.key")
    address = address and options.address("--address", address, daemon_settings.CLIENT_PORT)
    file.touch(mode=0o600, exist_ok=False)
    try:
        with connect() as client:
            door = client.ask(protocol.AddKey(member))
    except BaseException:
        file.unlink()
        raise
    address = address or door.address.replace(
        "0.0.0.0:", f"{socket.gethostname()}:", door.address.startswith("0.")
    )
    key = Key(address=address, server=door.server, public=public, secret=secret)
    file.write_bytes(msgspec.json.format(msgspec.json.encode(key)) + b"\n")
    say(str(file))
    tell(
        f"Give this file to {name} alone. With RLCTL_KEY set to its path, rlctl uses the daemon at {address}."
    )
    if role != "viewer":
        tell(f"{name} can now run any code as the daemon's user.")


@keys.command
def ls(*, json: Json = False) -> None:
    """List who has a key."""
    with connect() as client:
        members = client.ask(protocol.ListKeys())
    if json:
        say_json(members)
    else:
        rows = ((one.name, one.role, "-" if one.max_devices is None else one.max_devices) for one in members)
        say_table(("NAME", "ROLE", "MAX DEVICES"), rows)


keys.default(ls)


@keys.command
def rm(name: str, /) -> None:
    """Take someone off the list, at once. Their runs go on."""
    with connect() as client:
        client.ask(protocol.RemoveKey(name))
    say(f"{name} removed")
