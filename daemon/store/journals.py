"""Reading a run's journals into the database, at once or, if that is not possible, later.

While the database's disk is full, only the run's state is recorded, and the journal stays whole. The run then
has a backlog, as it has while its folder does not answer. The backlog's text tells the user why.
"""

import contextlib
import functools
import json
import shutil
import sqlite3
from pathlib import Path

from rlctl.daemon.files import folders, outputs
from rlctl.daemon.store.ingest import Ingest
from rlctl.daemon.store.reserve import DatabaseFull, is_full
from rlctl.daemon.store.writer import Store, persistently
from rlctl.run import journal
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.system.files import is_storage_lost

_ENTRIES_AT_ONCE = 500
_BYTES_AT_ONCE = 2**22


def backlog_for(error: BaseException) -> str:
    """What to tell the user of an error that may pass. Empty for any other error."""
    if isinstance(error, DatabaseFull):
        return f"{error.place}: the disk is full, so new metrics, samples and logs wait until there is room"
    if isinstance(error, folders.FolderHangs):
        return f"{error.place}: {error.cause}, so new metrics, samples and logs wait until it does"
    if is_storage_lost(error):
        return f"new metrics, samples and logs wait until the run's folder can be read ({error})"
    return ""


class Journals:
    def __init__(self, store: Store, run: str, folder: RunFolder) -> None:
        self._store, self._run, self._folder = store, run, folder
        self._skimmed_to: dict[int, int] = {}
        """By attempt, the offset up to which the run's state is recorded."""

    def note_delay(self, error: BaseException) -> None:
        with contextlib.suppress(DatabaseFull, sqlite3.OperationalError):
            self._store.set_backlog(self._run, backlog_for(error))

    async def follow(self, attempt: int, seconds: float) -> bool:
        """Record some of a running attempt's new entries. Returns whether there were any."""
        try:
            found = await self._take_some(attempt, seconds)
        except DatabaseFull as error:
            self.note_delay(error)
            return await self._skim_some(attempt, seconds)
        if not found:
            await persistently(lambda: self._store.set_backlog(self._run, ""))
        return found

    async def finish(self, last_attempt: int) -> None:
        """Take in every journal that is left, once no driver runs."""
        folder = self._folder
        for attempt in range(1, last_attempt + 1):
            path = folder.journal(attempt)
            if await folders.call(folder.root, path.exists):
                while await self._take_some(attempt, folders.TIMEOUT_SECONDS):
                    pass
                await folders.call(folder.root, functools.partial(shutil.rmtree, path, ignore_errors=True))

    async def tidy(self, attempt: int) -> None:
        """Once an attempt's processes are gone, remove its unfinished checkpoints and redact its output."""
        folder = self._folder

        def remove_partials() -> None:
            for partial in folder.checkpoints.glob("partial*"):
                shutil.rmtree(partial, ignore_errors=True)

        await folders.call_long(folder.root, remove_partials)
        await folders.call(folder.root, lambda: outputs.tidy(folder, attempt))

    async def clear_backlog(self, last_attempt: int) -> None:
        """Do what could not be done when the attempt ended."""
        store, run = self._store, self._run
        await self.finish(last_attempt)
        await self.tidy(last_attempt)
        steps = await folders.call(self._folder.root, CheckpointFolder(self._folder.checkpoints).steps)

        def record() -> None:
            store.drop_progress(run)
            store.update(run, checkpoints=json.dumps(steps))  # the journal does not know of later pruning
            has_steps = "exists (select 1 from metrics where run = :run)"
            store.db.execute(f"update trackers set behind = 1 where run = :run and {has_steps}", {"run": run})
            store.set_backlog(run, "")

        store.write(record)

    async def _take_some(self, attempt: int, seconds: float) -> bool:
        store, path = self._store, self._folder.journal(attempt)
        ingest = Ingest(store, self._run, attempt)
        offset = ingest.offset()
        if not store.has_room():
            raise DatabaseFull(store.reserve.database)
        entries = await folders.call(self._folder.root, lambda: _read_some(path, offset), seconds)

        def take() -> None:
            try:
                if ingest.offset() == offset:  # else another task has taken them in meanwhile
                    ingest.take(entries)
            except sqlite3.OperationalError as error:
                if not is_full(error):
                    raise
                store.reserve.release()  # `has_room` is false until the reserve is whole again
                raise _NoRoom from error

        if entries:
            try:
                await persistently(take)
            except _NoRoom:
                raise DatabaseFull(store.reserve.database) from None
            offset = ingest.offset()
            await folders.call(self._folder.root, lambda: journal.discard(path, offset), seconds)
        return bool(entries)

    async def _skim_some(self, attempt: int, seconds: float) -> bool:
        ingest, path = Ingest(self._store, self._run, attempt), self._folder.journal(attempt)
        offset = max(ingest.offset(), self._skimmed_to.get(attempt, 0))
        entries = await folders.call(self._folder.root, lambda: _read_some(path, offset), seconds)
        if entries:
            await persistently(lambda: self._store.write(lambda: ingest.skim(entries)))
            self._skimmed_to[attempt] = entries[-1].end
        return bool(entries)


class _NoRoom(Exception):
    """Gets past `persistently`, which would wait for room."""


def _read_some(path: Path, offset: int) -> list[journal.Entry]:
    entries = []
    for entry in journal.read(path, offset):
        entries.append(entry)
        if len(entries) == _ENTRIES_AT_ONCE or entry.end - offset >= _BYTES_AT_ONCE:
            break
    return entries
