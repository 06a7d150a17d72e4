"""Implements an attempt's journal, an append-only log that the driver writes and the daemon reads.

The journal is a folder of segments, each named for the offset at which it starts, so that ingested segments
can be deleted. After a header with the format's version, each entry is its length, its CRC-32, and a msgpack
pair of time and event. A reader stops at an incomplete entry.
"""

import os
import struct
import threading
import time
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from rlctl.errors import RlctlError
from rlctl.run.events import Event
from rlctl.system.files import sync

HEADER = b"rlctl journal 1\n"
SEGMENT_BYTES = 2**26
_FRAME = struct.Struct("<II")
_DECODER = msgspec.msgpack.Decoder(tuple[float, Event])


class Entry(NamedTuple):
    time: float
    event: Event
    end: int
    """Where the next entry starts."""


def encode(event: Event, at: float | None = None) -> bytes:
    """Encode an event as an entry, by default with the current time."""
    body = msgspec.msgpack.encode((at or time.time(), event))
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


class Journal:
    def __init__(self, folder: Path, segment_bytes: int = SEGMENT_BYTES) -> None:
        folder.mkdir()
        self._folder = folder
        self._segment_bytes = segment_bytes
        self._lock = threading.Lock()
        self._start = 0
        self._file = (folder / "0").open("xb", buffering=0)

    def write(self, event: Event) -> None:
        self.append(encode(event))

    def append(self, entry: bytes) -> None:
        with self._lock:
            if self._file.tell() >= self._segment_bytes:
                self._next_segment()
            length = self._file.tell()
            rest = memoryview((b"" if length else HEADER) + entry)
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                # Half an entry would hide all later entries, such as the report that the disk is full.
                self._file.truncate(self._file.seek(length))
                raise

    def start_segment(self) -> int:
        """Finish the segment unless it is empty, and return the offset at which the open segment starts."""
        with self._lock:
            if self._file.tell():
                self._next_segment()
            return self._start

    def _next_segment(self) -> None:
        start = self._start + self._file.tell()
        os.fsync(self._file.fileno())
        next_file = (self._folder / str(start)).open("xb", buffering=0)
        self._file.close()
        self._file, self._start = next_file, start

    def sync(self) -> None:
        with self._lock:
            os.fsync(self._file.fileno())
        for folder in (self._folder, *self._folder.parents[:2]):
            sync(folder)

    def close(self) -> None:
        self.sync()
        self._file.close()


def _segment_starts(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def read(folder: Path, offset: int = 0) -> Iterator[Entry]:
    """Yield the complete entries from `offset` on, which is 0 or an earlier entry's `end`."""
    starts = _segment_starts(folder)
    first = max(0, bisect_right(starts, offset) - 1)
    for start in starts[first:]:
        if start > offset:  # the previous segment ends in a torn entry
            return
        with (folder / str(start)).open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            header = file.read(len(HEADER))
            if header != HEADER:
                if header.startswith(HEADER[:-2]) and len(header) == len(HEADER):
                    cause = "this rlctl cannot read the journal's format"
                    raise RlctlError(str(folder), cause, "Upgrade rlctl.")
                return
            file.seek(max(offset - start, len(HEADER)))
            while True:
                frame = file.read(_FRAME.size)
                if len(frame) < _FRAME.size:
                    break
                size, checksum = _FRAME.unpack(frame)
                if not 0 < size <= length - file.tell():
                    return
                body = file.read(size)
                if zlib.crc32(body) != checksum:
                    return
                offset = start + file.tell()
                yield Entry(*_DECODER.decode(body), end=offset)


def discard(folder: Path, offset: int) -> None:
    """Delete the segments that lie wholly before `offset`."""
    for start in [start for start in _segment_starts(folder) if start <= offset][:-1]:
        (folder / str(start)).unlink()
