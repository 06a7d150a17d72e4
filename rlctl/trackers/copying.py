"""From the daemon's record to a tracker, so that it has each step once, and none that was replaced.

A tracker can only be added to. So when steps that it was given are replaced, it gets a new *edition*: the
whole history again, as it now stands. How far an edition has come, only the tracker knows.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, Self

import msgspec

from rlctl.client.connection import Client
from rlctl.errors import too_new
from rlctl.rpc import protocol
from rlctl.rpc.reports import Step
from rlctl.run.events import ACTIVE, State
from rlctl.system.files import write_atomically

_POLL_SECONDS = 1.0


class Tracker(Protocol):
    def open(self, edition: int) -> int:
        """Begin an edition, or go on with it. Returns the step from which it wants to be given them."""

    def add(self, steps: list[Step]) -> None:
        """Also called with none, so that it can raise what went wrong in the background."""

    def withdraw(self) -> None:
        """Close an edition that has stale steps."""

    def close(self, state: State) -> None:
        """Returns once everything is delivered."""


class Cursor(msgspec.Struct):
    format: int = 1
    edition: int = 1
    end: int = 0
    """The edition has no step from this one on. It may lack some before."""
    seq: int | None = None
    """Up to this event, no step before `end` was replaced."""

    @classmethod
    def read(cls, path: Path) -> Self:
        cursor = msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
        if cursor.format != cls().format:
            raise too_new(path)
        return cursor


def copy(client: Client, run: str, tracker: Tracker, path: Path, beat: Callable[[int], None]) -> None:
    """Until the run is no longer active. `beat` gets the number of the newest event that was seen."""
    cursor = Cursor.read(path)
    first = tracker.open(cursor.edition)
    while True:
        news = client.ask(protocol.GetNewSteps(run, first, cursor.seq))
        beat(news.seq)
        if news.changed is not None and news.changed < cursor.end:
            tracker.withdraw()
            beat(news.seq)
            cursor = Cursor(edition=cursor.edition + 1)
            write_atomically(path, msgspec.json.encode(cursor))
            first = tracker.open(cursor.edition)
            continue
        first, cursor.seq = news.next, news.seq
        if news.steps:  # noted first, or a crash could leave steps in the tracker that nobody knows of
            cursor.end = max(cursor.end, first)
            write_atomically(path, msgspec.json.encode(cursor))
        tracker.add(news.steps)
        if not news.more:
            if news.state not in ACTIVE:
                return tracker.close(news.state)
            time.sleep(_POLL_SECONDS)
