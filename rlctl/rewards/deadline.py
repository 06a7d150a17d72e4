"""Suspends a reward process's deadline, so that loading a library does not count against a completion."""

import contextlib
from collections.abc import Callable, Iterator

SUSPEND, RESTART = "suspend\n", "restart\n"
"""The control lines that a reward process may send before its output."""

listeners: list[Callable[[str], object]] = []
"""The functions that send a control line. A process without a deadline has none."""


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    _send(SUSPEND)
    try:
        yield
    finally:
        _send(RESTART)


def _send(line: str) -> None:
    for listener in listeners:
        listener(line)
