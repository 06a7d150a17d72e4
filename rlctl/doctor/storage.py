"""The doctor's checks of the folders that rlctl writes to."""

import os
import shutil
import socket
from pathlib import Path

import msgspec
import psutil

from rlctl.errors import RlctlError
from rlctl.system.daemon_settings import Settings
from rlctl.system.paths import Home
from rlctl.system.resources import DeviceNames
from rlctl.text.display import size
from rlctl.text.urls import require_local

_LEAST_FOR_THE_HOME = 2**30
_LEAST_FOR_RUNS = 5 * 2**30  # three checkpoints of the quickstart's model
_LEAST_SHARED_MEMORY = 2**30  # half of which Ray's object store takes
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "lustre", "gpfs", "beegfs", "panfs", "wekafs"),
    *("ceph", "ceph-fuse", "glusterfs", "juicefs", "sshfs", "s3fs", "gcsfuse"),
)


def home() -> str:
    root, elsewhere = Home.current().root, "Set RLCTL_HOME to a folder on a local disk"
    if (kind := _file_system(root)) in _NETWORK_FILE_SYSTEMS:
        cause = f"it is on a network file system ({kind}), where the database can be damaged"
        raise RlctlError(f"home {root}", cause, f"{elsewhere}. `rlctl daemon start --runs` puts runs apart.")
    return _room("home", root, _LEAST_FOR_THE_HOME, elsewhere)


def runs() -> str:
    here = Home.current()
    given = require_local("RLCTL_RUNS", os.environ.get("RLCTL_RUNS", ""))
    try:
        chosen = given or Settings.read(here.settings).runs or here.runs
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        fix = "Remove it, and give `rlctl daemon start` its options again."
        raise RlctlError(str(here.settings), f"it is damaged ({error})", fix) from None
    elsewhere = "Choose another folder with RLCTL_RUNS or `rlctl daemon start --runs`"
    return _room("runs folder", Path(chosen).expanduser().resolve(), _LEAST_FOR_RUNS, elsewhere)


def _room(name: str, folder: Path, least: int, elsewhere: str) -> str:
    """A folder that is not there yet is judged by the one that it would be made in."""
    nearest, place = next(one for one in (folder, *folder.parents) if one.exists()), f"{name} {folder}"
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise RlctlError(place, f"{nearest} is no folder that you can write to", f"{elsewhere}.")
    if (free := shutil.disk_usage(nearest).free) < least:
        cause = f"only {size(free)} is free, and it should have {size(least)}"
        raise RlctlError(place, cause, f"{elsewhere}, or make room, as `rlctl prune` and `rlctl rm` do.")
    return f"{place}: {size(free)} free"


def _file_system(folder: Path) -> str:
    """Of mounts at one place, the last hides the others."""
    kinds = {Path(one.mountpoint): one.fstype for one in psutil.disk_partitions(all=True)}
    return next((kinds[one] for one in (folder, *folder.parents) if one in kinds), "").removeprefix("fuse.")


def sockets() -> str:
    """Some file systems, such as a virtual machine's shared folders, cannot hold one."""
    here = Home.current()
    folder = here.sockets()
    with socket.socket(socket.AF_UNIX) as trial:
        try:
            trial.bind(str(path := folder / f"doctor-{os.getpid()}"))
        except OSError as error:
            cause = f"no socket can be made there ({error})"
            raise RlctlError(str(folder), cause, "Set RLCTL_HOME to a folder on a local disk.") from None
        path.unlink()
    return f"sockets are in {folder}" + ", since the home's path is too long" * (folder.parent != here.root)


def shared_memory(found: DeviceNames) -> str:
    """With one device only Ray would use it, and Ray makes do with a file."""
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    if free >= _LEAST_SHARED_MEMORY:
        return f"/dev/shm: {size(free)} free"
    if len(found.gpus) > 1:
        cause = f"only {size(free)} is free, and NCCL needs it between GPUs"
        fix = f"Make it {size(_LEAST_SHARED_MEMORY)} or more: for Docker, --shm-size=8g."
        raise RlctlError("/dev/shm", cause, fix)
    return f"/dev/shm: only {size(free)} free, which does no harm without several GPUs"
