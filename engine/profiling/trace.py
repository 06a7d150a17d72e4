"""A trace of one step on one worker, in the JSON format that Perfetto opens."""

import gzip
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from rlctl.engine.devices import Device

_HEADER_BYTES = 2**20
_DRIVER_TRACK = 2**30  # in place of a process id, which on another node could be the worker's own


class PhaseSpan(NamedTuple):
    """A span of time that the driver spent in a phase, in nanoseconds of the wall clock."""

    phase: str
    start: int
    end: int


class Trace:
    def __init__(self, device: Device) -> None:
        self._finish = device.trace()

    def save(self, path: Path, phases: list[PhaseSpan]) -> None:
        """Stop, and write the file. torch's events are copied unparsed, since there can be millions."""
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=path.parent) as scratch:
            plain, packed = Path(scratch, "trace.json"), Path(scratch, path.name)
            self._finish(plain)
            with plain.open("rb") as source, gzip.open(packed, "wb", 1) as target:
                target.write(_with_phases(source.read(_HEADER_BYTES), phases))
                shutil.copyfileobj(source, target, _HEADER_BYTES)
            packed.replace(path)


def _with_phases(start: bytes, phases: list[PhaseSpan]) -> bytes:
    """Add a track for the driver to the start of a trace, whose times are microseconds from a base.

    torch_npu's trace is a bare list of events, with the wall clock's times.
    """
    match = re.search(rb'"baseTimeNanoseconds":\s*(\d+)', start)
    base = int(match[1]) if match else 0
    track = {"pid": _DRIVER_TRACK, "tid": _DRIVER_TRACK}
    events: list[object] = [{"ph": "M", "name": "process_name", "args": {"name": "driver"}} | track]
    events += [
        {"ph": "X", "cat": "phase", "name": phase, "ts": (begin - base) // 1000, "dur": (end - begin) // 1000}
        | track
        for phase, begin, end in phases
    ]
    added = json.dumps(events)[1:-1].encode()
    return re.sub(rb'^\s*\[|"traceEvents":\s*\[', lambda opening: opening[0] + added + b",", start, count=1)
