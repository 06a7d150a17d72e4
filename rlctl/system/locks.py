"""File locks that show whether a process is alive: the kernel releases a lock however its holder dies."""

import fcntl
import os
from pathlib import Path


def try_lock(path: Path, mode: int = fcntl.LOCK_EX) -> int | None:
    """Take a lock, or return None. The lock lasts until every copy of the returned descriptor is closed."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: Path) -> bool:
    if not path.exists():
        return False
    descriptor = try_lock(path, fcntl.LOCK_SH)  # shared, so that two observers do not see each other
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None
