"""Reads a run's journals into the database, at once or, if that is not possible, later.

While the database's disk is full, only the run's state is recorded, and the journal is kept. The run then has
a backlog, as it has while its folder hangs. The backlog's message tells the user why.
"""

import contextlib
import functools
import json
import shutil
import sqlite3
from pathlib import Path

from rlctl.daemon.files import folders, outputs
from rlctl.daemon.store.ingest import Ingester
from rlctl.daemon.store.reserve import DatabaseFull, is_full
from rlctl.daemon.store.writer import Store, with_retries
from rlctl.run import journal
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.system.files import is_storage_lost

_BATCH_ENTRIES = 500
_BATCH_BYTES = 2**22


def backlog_message(error: BaseException) -> str:
    """Describe a transient error to the user. Any other error gives an empty message."""
    if isinstance(error, DatabaseFull):
        return f"{error.place}: the disk is full, so new metrics, samples and logs wait until there is space"
    if isinstance(error, folders.FolderHangs):
        return f"{error.place}: {error.cause}, so new metrics, samples and logs wait until it does"
    if is_storage_lost(error):
        return f"new metrics, samples and logs wait until the run's folder can be read ({error})"
    return ""


class JournalReader:
    def __init__(self, store: Store, run: str, folder: RunFolder) -> None:
        self._store = store
        self._run = run
        self._folder = folder
        self._state_offsets: dict[int, int] = {}
        """For each attempt, the offset up to which the run's state is recorded."""

    def report_delay(self, error: BaseException) -> None:
        with contextlib.suppress(DatabaseFull, sqlite3.OperationalError):
            self._store.set_backlog(self._run, backlog_message(error))

    async def ingest_new(self, attempt: int, seconds: float) -> bool:
        """Ingest a batch of a running attempt's new entries, and return whether there were any."""
        try:
            had_entries = await self._ingest_batch(attempt, seconds)
        except DatabaseFull as error:
            self.report_delay(error)
            return await self._ingest_state_only(attempt, seconds)
        if not had_entries:
            await with_retries(lambda: self._store.set_backlog(self._run, ""))
        return had_entries

    async def ingest_remaining(self, last_attempt: int) -> None:
        """Ingest and delete every journal that is left. No driver may be running."""
        folder = self._folder
        for attempt in range(1, last_attempt + 1):
            path = folder.journal(attempt)
            if await folders.call(folder.root, path.exists):
                while await self._ingest_batch(attempt, folders.TIMEOUT_SECONDS):
                    pass
                await folders.call(folder.root, functools.partial(shutil.rmtree, path, ignore_errors=True))

    async def clean_up(self, attempt: int) -> None:
        """Once an attempt's processes are gone, remove its unfinished checkpoints and redact its output."""
        folder = self._folder

        def remove_partials() -> None:
            for partial in folder.checkpoints.glob("partial*"):
                shutil.rmtree(partial, ignore_errors=True)

        await folders.call_long(folder.root, remove_partials)
        await folders.call(folder.root, lambda: outputs.truncate_and_redact(folder, attempt))

    async def clear_backlog(self, last_attempt: int) -> None:
        """Do the ingestion and clean-up that were not possible when the attempt ended."""
        store, run = self._store, self._run
        await self.ingest_remaining(last_attempt)
        await self.clean_up(last_attempt)
        steps = await folders.call(self._folder.root, CheckpointFolder(self._folder.checkpoints).steps)

        def record() -> None:
            store.drop_progress(run)
            store.update(run, checkpoints=json.dumps(steps))  # the journal does not know of later pruning
            has_steps = "exists (select 1 from metrics where run = :run)"
            store.db.execute(f"update trackers set behind = 1 where run = :run and {has_steps}", {"run": run})
            store.set_backlog(run, "")

        store.write(record)

    async def _ingest_batch(self, attempt: int, seconds: float) -> bool:
        store = self._store
        path = self._folder.journal(attempt)
        ingester = Ingester(store, self._run, attempt)
        offset = ingester.offset()
        if not store.has_space():
            raise DatabaseFull(store.reserve.database)
        entries = await folders.call(self._folder.root, lambda: _read_batch(path, offset), seconds)
        if not entries:
            return False

        def ingest() -> None:
            try:
                if ingester.offset() == offset:  # otherwise another task has ingested the entries meanwhile
                    ingester.ingest(entries)
            except sqlite3.OperationalError as error:
                if not is_full(error):
                    raise
                store.reserve.release()  # `has_space` is false until the reserve has been refilled
                raise _DiskFull from error

        try:
            await with_retries(ingest)
        except _DiskFull:
            raise DatabaseFull(store.reserve.database) from None
        new_offset = ingester.offset()
        await folders.call(self._folder.root, lambda: journal.discard(path, new_offset), seconds)
        return True

    async def _ingest_state_only(self, attempt: int, seconds: float) -> bool:
        path = self._folder.journal(attempt)
        ingester = Ingester(self._store, self._run, attempt)
        offset = max(ingester.offset(), self._state_offsets.get(attempt, 0))
        entries = await folders.call(self._folder.root, lambda: _read_batch(path, offset), seconds)
        if entries:
            await with_retries(lambda: self._store.write(lambda: ingester.ingest_state_only(entries)))
            self._state_offsets[attempt] = entries[-1].end
        return bool(entries)


class _DiskFull(Exception):
    """Escapes `with_retries`, which would catch `DatabaseFull` and wait for space."""


def _read_batch(path: Path, offset: int) -> list[journal.Entry]:
    entries = []
    for entry in journal.read(path, offset):
        entries.append(entry)
        if len(entries) == _BATCH_ENTRIES or entry.end - offset >= _BATCH_BYTES:
            break
    return entries
