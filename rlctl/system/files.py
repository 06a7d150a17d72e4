"""Private files, atomic writes, and the errors of a full or lost disk."""

import contextlib
import errno
import os
import stat
from pathlib import Path

from rlctl.errors import BadInput, Unreachable


def make_private(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # SQLite's WAL and rotated logs come and go
        mode = path.stat().st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            path.chmod(mode & 0o700)


def private_file(path: Path) -> Path:
    """Create an empty file that only this user can read, or make an existing file private.

    An existing file is not opened, since closing it would drop this process's SQLite locks on it.
    """
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    make_private(path)
    return path


def private_folder(folder: Path) -> Path:
    """Create a folder that only this user can enter, or check that an existing folder is such a folder.

    Kubernetes opens a volume's folders to the pod's `fsGroup` at each mount. That is undone here, unless
    another user has put something in the folder meanwhile.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o007
    if is_private and status.st_mode & 0o070:
        is_private = all(path.lstat().st_uid == status.st_uid for path in folder.rglob("*"))
        if is_private:
            folder.chmod(0o700)
    if not is_private:
        raise Unreachable(
            str(folder), "is not a private folder of this user", "Remove it, or use another RLCTL_HOME."
        )
    return folder


def require_writable(key: str, folder: Path) -> None:
    """Refuse a folder in a recipe unless the folder can be written or created."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(key, f"{nearest} is not a writable folder", "Give another folder.")


def disk_use(folder: Path) -> int:
    """Count the bytes under a folder, in which files may come and go meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_storage_lost(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE)


def sync(path: Path) -> None:
    """Call fsync on a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write a file so that it is either complete or unchanged. By default, only this user can read it."""
    partial = path.with_name(path.name + ".partial")
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
    sync(partial)
    partial.replace(path)
    sync(path.parent)
