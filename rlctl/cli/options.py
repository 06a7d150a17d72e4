"""Options that describe a machine, for `daemon start` and `join`."""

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
    Parameter(
        help="The cores that runs may use. By default, all.", validator=validators.Number(gte=0, lte=4096)
    ),
]
Devices = Annotated[
    str | None, Parameter(help="The GPUs or NPUs that runs may use, as in 0,1. By default, all visible.")
]


def devices_named(devices: str) -> DeviceNames:
    """They are GPUs, unless only NPUs are visible. Of the other kind none is used."""
    found, wanted = machine.find_devices(), [name.strip() for name in devices.split(",") if name.strip()]
    present, kind = found.gpus or found.npus, "NPU" if found.npus and not found.gpus else "GPU"
    if missing := [name for name in wanted if name not in present]:
        raise BadInput(
            "--devices",
            f"there is no {kind} {missing[0]}",
            f"Visible: {', '.join(present) or 'none, and no NPU'}.",
        )
    if found.gpus:
        return DeviceNames(gpus=list(dict.fromkeys(wanted)))
    return DeviceNames(npus=[name for name in present if name in wanted])


def address(place: str, text: str, default_port: int) -> str:
    """As HOST:PORT."""
    found = re.fullmatch(r"([A-Za-z0-9][\w.-]{0,252})(?::([0-9]{1,5}))?", text, re.ASCII)
    if not found or not 0 < (port := int(found[2] or default_port)) < 65535:
        raise BadInput(
            place, f"{text!r:.80} is no address", "Give HOST or HOST:PORT, with a name or an IPv4 address."
        )
    return f"{found[1]}:{port}"


def token_in(path: Path) -> Path:
    if not (path.is_file() and os.access(path, os.R_OK) and path.stat().st_size):
        raise BadInput("--token-file", f"no token can be read from {path}", "Check the path, and its rights.")
    return path.resolve()
