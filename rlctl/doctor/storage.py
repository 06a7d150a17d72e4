"""Checks the folders that rlctl writes to."""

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

_MIN_HOME_BYTES = 2**30
_MIN_RUNS_BYTES = 5 * 2**30  # three checkpoints of the quickstart's model
_MIN_SHM_BYTES = 2**30  # half of which Ray's object store takes
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "lustre", "gpfs", "beegfs", "panfs", "wekafs"),
    *("ceph", "ceph-fuse", "glusterfs", "juicefs", "sshfs", "s3fs", "gcsfuse"),
)


def home() -> str:
    root = Home.current().root
    elsewhere = "Set RLCTL_HOME to a folder on a local disk"
    kind = _file_system(root)
    if kind in _NETWORK_FILE_SYSTEMS:
        cause = f"it is on a network file system ({kind}), where the database can be damaged"
        raise RlctlError(f"home {root}", cause, f"{elsewhere}. `rlctl daemon start --runs` moves the runs.")
    return _check_folder("home", root, _MIN_HOME_BYTES, elsewhere)


def runs() -> str:
    here = Home.current()
    given = require_local("RLCTL_RUNS", os.environ.get("RLCTL_RUNS", ""))
    try:
        chosen = given or Settings.read(here.settings).runs or here.runs
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        fix = "Remove it, and give `rlctl daemon start` its options again."
        raise RlctlError(str(here.settings), f"it is damaged ({error})", fix) from None
    elsewhere = "Choose another folder with RLCTL_RUNS or `rlctl daemon start --runs`"
    return _check_folder("runs folder", Path(chosen).expanduser().resolve(), _MIN_RUNS_BYTES, elsewhere)


def _check_folder(name: str, folder: Path, min_bytes: int, elsewhere: str) -> str:
    """Check that a folder is writable and has space. A missing folder is judged by its nearest ancestor."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    place = f"{name} {folder}"
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise RlctlError(place, f"{nearest} is not a folder that you can write to", f"{elsewhere}.")
    if (free := shutil.disk_usage(nearest).free) < min_bytes:
        cause = f"only {size(free)} is free, and it should have {size(min_bytes)}"
        raise RlctlError(place, cause, f"{elsewhere}, or free space with `rlctl prune` or `rlctl rm`.")
    return f"{place}: {size(free)} free"


def _file_system(folder: Path) -> str:
    """Return the type of a folder's file system. The last mount at a path hides the earlier mounts."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[path] for path in (folder, *folder.parents) if path in types), "").removeprefix(
        "fuse."
    )


def sockets() -> str:
    """Check that Unix sockets can be made. Some file systems, such as a VM's shared folders, refuse them."""
    here = Home.current()
    folder = here.sockets()
    path = folder / f"doctor-{os.getpid()}"
    with socket.socket(socket.AF_UNIX) as trial:
        try:
            trial.bind(str(path))
        except OSError as error:
            cause = f"no socket can be made there ({error})"
            raise RlctlError(str(folder), cause, "Set RLCTL_HOME to a folder on a local disk.") from None
        path.unlink()
    why = "" if folder.parent == here.root else ", since the home's path is too long"
    return f"sockets are in {folder}{why}"


def shared_memory(devices: DeviceNames) -> str:
    """Check /dev/shm. With one device only Ray would use it, and Ray falls back to a file."""
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    if free >= _MIN_SHM_BYTES:
        return f"/dev/shm: {size(free)} free"
    if len(devices.gpus) > 1:
        cause = f"only {size(free)} is free, and NCCL needs it between GPUs"
        fix = f"Make it {size(_MIN_SHM_BYTES)} or more: for Docker, --shm-size=8g."
        raise RlctlError("/dev/shm", cause, fix)
    return f"/dev/shm: only {size(free)} free, which does no harm without several GPUs"
