"""An attempt's journal: a file that only grows, written by the driver and read by the daemon.

After a header with the format's version, each entry is its length, its CRC-32, and a msgpack pair of
time and event. A reader stops at an entry that is not whole.
"""

import os
import struct
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from rlctl.errors import RlctlError
from rlctl.events import Event

HEADER = b"rlctl journal 1\n"
_FRAME = struct.Struct("<II")
_DECODER = msgspec.msgpack.Decoder(tuple[float, Event])


class Entry(NamedTuple):
    time: float
    event: Event
    end: int
    """Where the next entry starts."""


class Journal:
    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self._lock = threading.Lock()
        self._append(HEADER)

    def write(self, event: Event) -> None:
        body = msgspec.msgpack.encode((time.time(), event))
        self._append(_FRAME.pack(len(body), zlib.crc32(body)) + body)

    def _append(self, data: bytes) -> None:
        with self._lock:
            start, rest = self._file.tell(), memoryview(data)
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                # Half an entry would hide all later ones, such as the one that says the disk is full.
                self._file.truncate(self._file.seek(start))
                raise

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self.sync()
        self._file.close()


def read(path: Path, offset: int = 0) -> Iterator[Entry]:
    """The whole entries from `offset` on, which is 0 or an earlier entry's `end`."""
    if not path.exists() or (length := path.stat().st_size) < max(len(HEADER), offset + 1):
        return
    with path.open("rb") as file:
        if file.read(len(HEADER)) != HEADER:
            raise RlctlError(str(path), "this rlctl cannot read the journal's format", "Upgrade rlctl.")
        file.seek(max(offset, len(HEADER)))
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            size, checksum = _FRAME.unpack(frame)
            if not 0 < size <= length - file.tell() or zlib.crc32(body := file.read(size)) != checksum:
                return
            yield Entry(*_DECODER.decode(body), end=file.tell())
