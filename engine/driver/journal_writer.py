"""Writing the journal in a thread, so that a slow disk holds up no step."""

import threading
from concurrent.futures import ThreadPoolExecutor

from rlctl.run import journal
from rlctl.run.events import Event

_MOST_PENDING = 2**28  # bytes; past this, the caller waits for the disk


class JournalWriter:
    """After a write has failed, later ones are dropped and each call raises, so the history has no hole."""

    def __init__(self, target: journal.Journal) -> None:
        self._journal, self._thread = target, ThreadPoolExecutor(1, "journal")
        self._room, self._pending = threading.Condition(), 0
        self._error: OSError | None = None

    def write(self, event: Event) -> None:
        self._require_no_error()
        entry = journal.encode(event)
        with self._room:
            self._room.wait_for(lambda: self._pending < _MOST_PENDING)
            self._pending += len(entry)
        self._thread.submit(self._append, entry)

    def _append(self, entry: bytes) -> None:
        try:
            if not self._error:
                self._journal.append(entry)
        except OSError as error:
            self._error = error
        finally:
            with self._room:
                self._pending -= len(entry)
                self._room.notify_all()

    def sync(self) -> None:
        """Returns when all that was written is on the disk."""
        self._thread.submit(int).result()
        self._require_no_error()
        self._journal.sync()

    def take_error(self) -> OSError | None:
        """Wait for the writes so far, and allow more even if one failed: the attempt's end must be told."""
        self._thread.submit(int).result()
        error, self._error = self._error, None
        return error

    def _require_no_error(self) -> None:
        if self._error:
            raise self._error
