"""Syncs metrics from the daemon to a tracker, so that the tracker has each step once and no replaced step.

Trackers are append-only. When a restart replaces steps that a tracker already has, the tracker gets a new
*revision* (a new W&B run or event file) with the whole history. Only the tracker knows how far it got.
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
    def open(self, revision: int) -> int:
        """Start or resume a revision, and return the first step that it needs."""

    def add(self, steps: list[Step]) -> None:
        """Log steps. This is also called with no steps, so that it can raise a background error."""

    def discard(self) -> None:
        """Close a revision that has stale steps."""

    def close(self, state: State) -> None:
        """Finish the revision, and return once everything is delivered."""


class Cursor(msgspec.Struct):
    """The sync's progress, which is stored in the run's folder."""

    format: int = 1
    revision: int = msgspec.field(default=1, name="edition")
    end: int = 0
    """The revision has only steps below `end`, though it may lack some of them."""
    seq: int | None = None
    """Up to this event, no step before `end` was replaced."""

    @classmethod
    def read(cls, path: Path) -> Self:
        cursor = msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
        if cursor.format != cls().format:
            raise too_new(path)
        return cursor


def sync_metrics(
    client: Client, run: str, tracker: Tracker, path: Path, heartbeat: Callable[[int], None]
) -> None:
    """Sync until the run is no longer active. `heartbeat` gets the number of the newest event seen."""
    cursor = Cursor.read(path)
    first = tracker.open(cursor.revision)
    while True:
        update = client.ask(protocol.GetNewSteps(run, first, cursor.seq))
        heartbeat(update.seq)
        if update.changed is not None and update.changed < cursor.end:
            tracker.discard()
            heartbeat(update.seq)
            cursor = Cursor(revision=cursor.revision + 1)
            write_atomically(path, msgspec.json.encode(cursor))
            first = tracker.open(cursor.revision)
            continue
        first = update.next
        cursor.seq = update.seq
        if update.steps:  # save the cursor first, or a crash could leave unknown steps in the tracker
            cursor.end = max(cursor.end, first)
            write_atomically(path, msgspec.json.encode(cursor))
        tracker.add(update.steps)
        if not update.more:
            if update.state not in ACTIVE:
                return tracker.close(update.state)
            time.sleep(_POLL_SECONDS)
