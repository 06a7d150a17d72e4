"""The `keys` command, which controls who may reach the daemon over TCP."""

import re
import socket
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import zmq
from cyclopts import App, Parameter, validators

from rlctl.cli import machine_options
from rlctl.cli.arguments import Json
from rlctl.cli.output import echo, echo_err, print_json, print_table
from rlctl.client.connection import connect
from rlctl.errors import BadInput
from rlctl.rpc import protocol, reports
from rlctl.rpc.keys import Key
from rlctl.system import daemon_settings

keys = App(name="keys", help="List, add, limit or remove the keys of remote clients.")
MaxPriority = Annotated[
    int | None, Parameter(validator=validators.Number(gte=-protocol.MAX_PRIORITY, lte=protocol.MAX_PRIORITY))
]


@keys.command
def add(
    name: str,
    /,
    *,
    role: reports.Role = "viewer",
    max_devices: Annotated[int | None, Parameter(validator=validators.Number(gte=0))] = None,
    max_priority: MaxPriority = None,
    file: Path | None = None,
    address: str | None = None,
) -> None:
    """Authorize a client, and write the key file to give them. They set RLCTL_KEY to its path.

    Parameters
    ----------
    name
        Their runs belong to this name.
    role
        A viewer only reads. A user also submits, which is the right to run code as the daemon's user, and
        steers their own runs. An admin can do everything.
    max_devices
        The most devices that their runs hold at once.
    max_priority
        The highest priority that they may give a run. By default 0, and for an admin 1000.
    file
        By default NAME.key.
    address
        HOST[:PORT] at which they reach the daemon, if that is not its --listen address.
    """
    public, secret = (key.decode() for key in zmq.curve_keypair())
    limits = {"max_devices": max_devices, "max_priority": max_priority}
    fields = {"name": name, "role": role, "public": public, **limits}
    try:
        member = msgspec.convert(fields, protocol.AuthorizedKey)
    except msgspec.ValidationError:
        fix = "Use up to 64 letters, digits and ._@+-"
        raise BadInput(name[:80], "this name, or --max-devices, is not allowed", fix) from None
    file = file or Path(f"{name}.key")
    address = address and machine_options.parse_address("--address", address, daemon_settings.CLIENT_PORT)
    file.touch(mode=0o600, exist_ok=False)
    try:
        with connect() as client:
            endpoint = client.ask(protocol.AddKey(member))
    except BaseException:
        file.unlink()
        raise
    address = address or re.sub(r"^0\.0\.0\.0:", f"{socket.gethostname()}:", endpoint.address)
    key = Key(address=address, server=endpoint.server, public=public, secret=secret)
    file.write_bytes(msgspec.json.format(msgspec.json.encode(key)) + b"\n")
    echo(str(file))
    echo_err(f"Give this file only to {name}. With RLCTL_KEY set to its path, rlctl connects to {address}.")
    if role != "viewer":
        echo_err(f"{name} can now run any code as the daemon's user.")


@keys.command(name="set")
def set_limits(
    name: str, /, *, max_devices: int | Literal["unlimited"] | None = None, max_priority: MaxPriority = None
) -> None:
    """Change a key's limits. The key file stays valid, and runs that have started continue.

    Parameters
    ----------
    name
        The key's name.
    max_devices
        The most devices that their runs hold at once, or `unlimited`.
    max_priority
        The highest priority that they may give a run.
    """
    given = {"max_devices": max_devices, "max_priority": max_priority}
    limits = {
        key: None if value == "unlimited" else value for key, value in given.items() if value is not None
    }
    if not limits:
        raise BadInput("keys set", "no limit is given", "Give --max-devices or --max-priority.")
    try:
        request = msgspec.convert({"name": name, **limits}, protocol.LimitKey)
    except msgspec.ValidationError:
        fix = "Give a number of devices, or `unlimited`."
        raise BadInput("--max-devices", f"{max_devices} is not allowed", fix) from None
    with connect() as client:
        client.ask(request)
    echo(f"The limits of {name} are changed.")


@keys.command
def ls(*, json: Json = False) -> None:
    """List who has a key."""
    with connect() as client:
        members = client.ask(protocol.ListKeys())
    if json:
        print_json(members)
    else:
        rows = (
            (
                member.name,
                member.role,
                "-" if member.max_devices is None else member.max_devices,
                member.max_priority,
            )
            for member in members
        )
        print_table(("NAME", "ROLE", "MAX DEVICES", "MAX PRIORITY"), rows)


keys.default(ls)


@keys.command
def rm(name: str, /) -> None:
    """Revoke a key immediately. Its owner's runs continue, under the key's device cap."""
    with connect() as client:
        # The runs are listed first, since an admin may remove their own key.
        left = [run.id for run in client.ask(protocol.ListRuns(0)) if run.owner == name and run.active]
        client.ask(protocol.RemoveKey(name))
    echo(f"{name} removed")
    if left:
        echo_err(f"These runs of {name} continue unless you `rlctl cancel` them: {' '.join(left)}")
