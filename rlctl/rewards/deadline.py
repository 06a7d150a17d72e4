"""How a reward process keeps the loading of a library from counting against a completion's deadline."""

import contextlib
from collections.abc import Callable, Iterator

SUSPEND, RESTART = "suspend\n", "restart\n"
"""The lines that a reward process may send before a grade."""

listeners: list[Callable[[str], object]] = []
"""Empty in a process that has no deadline."""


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
