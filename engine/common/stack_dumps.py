"""Prints a process's stacks shortly before the daemon would end it as hung."""

import contextlib
import faulthandler
from collections.abc import Iterator

_SHARE_OF_HANG_TIME = 0.8


def dump_stacks_before(hang_minutes: float) -> None:
    """Arm the timer: a thread in C that needs neither the GIL nor a signal, so it works on any node."""
    faulthandler.dump_traceback_later(60 * hang_minutes * _SHARE_OF_HANG_TIME, file=2)


@contextlib.contextmanager
def dump_stacks_on_hang(hang_minutes: float) -> Iterator[None]:
    dump_stacks_before(hang_minutes)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
