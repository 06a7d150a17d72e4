"""Signs of life. The daemon ends an attempt that gives none, by which time its stacks have been printed."""

import contextlib
import faulthandler
import itertools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rlctl.processes import START_MINUTES

_BEFORE_THE_END = 0.8


def dump_stacks_before(hang_minutes: float) -> None:
    """The timer is a thread in C: it needs no signal, so it works on any node, and not the GIL either."""
    faulthandler.dump_traceback_later(60 * hang_minutes * _BEFORE_THE_END, file=2)


@contextlib.contextmanager
def watched(hang_minutes: float) -> Iterator[None]:
    dump_stacks_before(hang_minutes)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class Pulse:
    def __init__(self, path: Path, hang_minutes: float) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._hang_minutes, self._beats = hang_minutes, itertools.count()
        self._doing, self._armed_at = "starting", -math.inf

    def beat(self, doing: str = "") -> None:
        started = self._doing == "starting" and doing
        self._doing = doing or self._doing
        os.pwrite(self._file, f"{self._doing} {next(self._beats)}".ljust(48).encode(), 0)
        if started or time.monotonic() - self._armed_at > 1:  # each time makes a thread
            self._armed_at = time.monotonic()
            dump_stacks_before(max(self._hang_minutes, START_MINUTES * (self._doing == "starting")))
