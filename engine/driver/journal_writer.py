"""Writes the journal in a background thread, so that a slow disk does not delay a step."""

import threading
from concurrent.futures import ThreadPoolExecutor

from rlctl.run import journal
from rlctl.run.events import Event

_MOST_PENDING = 2**28  # bytes; past this, the caller waits for the disk


class JournalWriter:
    """After a write has failed, later ones are dropped and each call raises, so the history has no hole."""

    def __init__(self, target: journal.Journal) -> None:
        self._journal = target
        self._thread = ThreadPoolExecutor(1, "journal")
        self._drained = threading.Condition()
        self._pending_bytes = 0
        self._error: OSError | None = None

    def write(self, event: Event) -> None:
        self._require_no_error()
        entry = journal.encode(event)
        with self._drained:
            self._drained.wait_for(lambda: self._pending_bytes < _MOST_PENDING)
            self._pending_bytes += len(entry)
        self._thread.submit(self._append, entry)

    def _append(self, entry: bytes) -> None:
        try:
            if not self._error:
                self._journal.append(entry)
        except OSError as error:
            self._error = error
        finally:
            with self._drained:
                self._pending_bytes -= len(entry)
                self._drained.notify_all()

    def sync(self) -> None:
        """Wait until every event is on the disk."""
        self._drain()
        self._require_no_error()
        self._journal.sync()

    def take_error(self) -> OSError | None:
        """Wait for pending writes and clear any error, so that the attempt's end can still be written."""
        self._drain()
        error, self._error = self._error, None
        return error

    def _drain(self) -> None:
        self._thread.submit(lambda: None).result()

    def _require_no_error(self) -> None:
        if self._error:
            raise self._error
