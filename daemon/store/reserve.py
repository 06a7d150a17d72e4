"""Reserves disk space for the database, so that a full disk does not stop all writes.

The reserve is spent on state changes and deletions. Samples, metrics and logs wait in their journals.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rlctl.errors import RlctlError

T = TypeVar("T")
_MAX_BYTES = 2**25  # SQLite's WAL grows to 4 MiB, and a checkpoint of the WAL adds as much to the database
_FIRST_RELEASE_BYTES = 2**17
_RETRY_SECONDS = 1.0
# SQLite reports an exceeded quota, and a failure to grow the WAL's index, as I/O errors.
_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class DatabaseFull(RlctlError):
    def __init__(self, database: Path) -> None:
        fix = "Free some space on that disk, for example with `rlctl prune` or `rlctl rm`."
        super().__init__(str(database), "the database's disk is full", fix)


def is_full(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", None) in _FULL


class Reserve:
    def __init__(self, database: Path) -> None:
        self.database = database
        self._path = database.with_name("reserve")
        self._target_bytes = min(_MAX_BYTES, shutil.disk_usage(database.parent).total // 4)
        self._next_refill = 0.0

    def _held_bytes(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def refill(self) -> int:
        """Refill the reserve if the disk has space for that, and return how many bytes are still missing."""
        held = self._held_bytes()
        missing = self._target_bytes - held
        if missing <= 0:
            return 0
        if time.monotonic() < self._next_refill:
            return missing
        self._next_refill = time.monotonic() + _RETRY_SECONDS
        if shutil.disk_usage(self._path.parent).free < missing + _FIRST_RELEASE_BYTES:
            return missing
        try:
            with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                try:
                    os.posix_fallocate(file.fileno(), held, missing)
                except OSError:
                    file.truncate(held)
                    raise
        except OSError:  # a quota does not show in the disk's free space
            return missing
        return 0

    def release(self, size: int = _FIRST_RELEASE_BYTES) -> bool:
        """Give some of the reserve back to the disk, and return whether any was left."""
        held = self._held_bytes()
        if held:
            os.truncate(self._path, max(0, held - size))
        self._next_refill = time.monotonic() + _RETRY_SECONDS
        return held > 0

    def commit_using_reserve(self, write: Callable[[], T]) -> T:
        """Repeat a transaction that finds the disk full, each time with more of the reserve released."""
        size = _FIRST_RELEASE_BYTES
        while True:
            try:
                return write()
            except sqlite3.OperationalError as error:
                if not is_full(error):
                    raise
                if not self.release(size):
                    raise DatabaseFull(self.database) from error
                size *= 2
