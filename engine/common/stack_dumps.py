"""Printing a process's stacks shortly before the daemon would end it as hung."""

import contextlib
import faulthandler
from collections.abc import Iterator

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
