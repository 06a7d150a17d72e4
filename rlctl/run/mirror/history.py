"""Keeps the events that wait to be mirrored. The daemon deletes the attempts' journals as it reads them."""

from collections.abc import Iterable
from pathlib import Path

from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.run.journal import Journal

Position = tuple[int, int]
"""A journal's number, and the offset at which one of its segments starts."""
LEFT_OUT = (events.Progress, events.Started, events.Ended, events.Mirrored)
"""The events that describe an attempt's processes, and say nothing about the run's steps."""


def open_journal(folder: RunFolder) -> tuple[int, Journal]:
    """Start the next journal, and return it with its number."""
    folder.mirror_history.mkdir(parents=True, exist_ok=True)
    number = 1 + max((int(path.name) for path in folder.mirror_history.glob("[0-9]*")), default=0)
    return number, Journal(folder.mirror_history / str(number))


def inherit(folder: RunFolder, steps: Iterable[dict[str, float]]) -> None:
    """Begin a fork's history with its parent's metrics."""
    _, journal = open_journal(folder)
    for metrics in steps:
        values = {name: value for name, value in metrics.items() if name != "step"}
        journal.write(events.Metrics(int(metrics["step"]), values))
    journal.close()


def segments(folder: RunFolder) -> dict[Position, Path]:
    """Return the segments that are on the disk, in order."""
    paths = folder.mirror_history.glob("[0-9]*/[0-9]*")
    return dict(sorted(((int(path.parent.name), int(path.name)), path) for path in paths))
