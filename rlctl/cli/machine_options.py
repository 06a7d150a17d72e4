"""Parses the options that describe a machine, which `daemon start` and `join` share."""

import os
import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from rlctl.errors import BadInput
from rlctl.system import machine
from rlctl.system.resources import DeviceNames

Cpus = Annotated[
    int | None,
    Parameter(help="CPU cores for runs. By default, all.", validator=validators.Number(gte=0, lte=4096)),
]
Devices = Annotated[
    str | None, Parameter(help="The GPUs or NPUs that runs may use, as in 0,1. By default, all visible.")
]


def parse_devices(devices: str) -> DeviceNames:
    """Parse `--devices`. The names mean GPUs unless only NPUs are visible, and the other kind is unused."""
    visible = machine.find_devices()
    present = visible.gpus or visible.npus
    wanted = [name.strip() for name in devices.split(",") if name.strip()]
    if missing := [name for name in wanted if name not in present]:
        kind = "NPU" if visible.npus and not visible.gpus else "GPU"
        fix = f"Visible: {', '.join(present) or 'none, and no NPU'}."
        raise BadInput("--devices", f"there is no {kind} {missing[0]}", fix)
    if visible.gpus:
        return DeviceNames(gpus=list(dict.fromkeys(wanted)))
    return DeviceNames(npus=[name for name in present if name in wanted])


def parse_address(place: str, text: str, default_port: int) -> str:
    """Return HOST[:PORT] as HOST:PORT."""
    match = re.fullmatch(r"([A-Za-z0-9][\w.-]{0,252})(?::([0-9]{1,5}))?", text, re.ASCII)
    if not match or not 0 < int(match[2] or default_port) < 65535:
        fix = "Give HOST or HOST:PORT, with a name or an IPv4 address."
        raise BadInput(place, f"{text!r:.80} is not an address", fix)
    return f"{match[1]}:{int(match[2] or default_port)}"


def resolve_token_file(path: Path) -> Path:
    if not (path.is_file() and os.access(path, os.R_OK) and path.stat().st_size):
        raise BadInput("--token-file", f"no token can be read from {path}", "Check the path and its mode.")
    return path.resolve()
