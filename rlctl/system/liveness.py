"""Counts a process's progress inside long calls, so that they are not mistaken for a hang.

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
    """Count a wait that is sure to end, such as for a rate limit, as progress while it lasts."""
    token = object()
    _waits.add(token)
    try:
        yield
    finally:
        _waits.remove(token)
        note_progress()


def progress() -> int:
    """Return a counter that has changed since the last call if the process has made progress."""
    if _waits:
        note_progress()
    return _count
