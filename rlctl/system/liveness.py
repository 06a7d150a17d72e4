"""Counting a process's progress inside long calls, so that they are not taken for a hang.

Noting progress only adds to an integer. A thread of `engine/workers/heartbeat.py` reads the count.
"""

import contextlib
from collections.abc import Iterator

_count = 0
_waits: set[object] = set()


def note_progress() -> None:
    """Call this after each unit of work, such as a micro-batch or a tensor. Never call it while polling."""
    global _count
    _count += 1


@contextlib.contextmanager
def bounded_wait() -> Iterator[None]:
    """A wait that is sure to end, such as for a rate limit, counts as progress while it lasts."""
    _waits.add(token := object())
    try:
        yield
    finally:
        _waits.remove(token)
        note_progress()


def progress() -> int:
    """A number that differs from the last call's if the process has made progress since."""
    if _waits:
        note_progress()
    return _count
