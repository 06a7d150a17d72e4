"""Heartbeats. The daemon ends an attempt that gives none, by which time its stacks have been printed.

The daemon reads only the driver's heartbeat. Each worker reports its own progress in a file beside the
heartbeat's, which works from any node, and the driver beats when one of those files changes.
"""

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rlctl.engine.common.stack_dumps import dump_stacks_before, dump_stacks_on_hang
from rlctl.system import liveness
from rlctl.system.processes import START_MINUTES

_MAX_POLL_SECONDS = 10.0


def _on_change(read: Callable[[], object], act: Callable[[], None], hang_minutes: float) -> None:
    """Start a thread that calls `act` whenever `read` gives a new value."""

    def poll() -> None:
        last = None
        while True:
            time.sleep(min(_MAX_POLL_SECONDS, 60 * hang_minutes / 20))
            with contextlib.suppress(OSError):  # the work itself meets a full or lost disk soon enough
                value = read()
                if value != last:
                    act()
                    last = value

    threading.Thread(target=poll, name="heartbeat", daemon=True).start()


class WorkerHeartbeat:
    """Reports a worker's progress, and dumps its stacks when a call has made none for nearly too long."""

    def __init__(self, attempt_folder: Path, name: str, hang_minutes: float) -> None:
        self._path = attempt_folder / f"{name}.progress"
        self._call_minutes: float | None = None
        self._lock = threading.Lock()
        _on_change(liveness.progress, self._report, hang_minutes)

    @contextlib.contextmanager
    def during_call(self, hang_minutes: float) -> Iterator[None]:
        with dump_stacks_on_hang(hang_minutes):
            self._call_minutes = hang_minutes
            try:
                yield
            finally:
                with self._lock:
                    self._call_minutes = None

    def _report(self) -> None:
        with self._lock:
            if self._call_minutes:
                dump_stacks_before(self._call_minutes)
        # The file is closed each time, since only then does NFS show other nodes what was written.
        self._path.write_text(f"{os.getpid()} {liveness.progress()}")


class Heartbeat:
    """The driver's heartbeat. It also beats for progress in the driver's own threads, and in the workers."""

    def __init__(self, path: Path, hang_minutes: float) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._hang_minutes = hang_minutes
        self._beats = itertools.count()
        self._phase = "starting"
        self._armed_at = -math.inf
        self._lock = threading.Lock()

        def progress() -> object:
            reports = {report: report.read_bytes() for report in path.parent.glob("*.progress")}
            return liveness.progress(), reports

        _on_change(progress, self.beat, hang_minutes)

    def beat(self, phase: str = "") -> None:
        """Tell the daemon that the attempt is alive, and which phase it is in if that has changed."""
        with self._lock:
            just_started = self._phase == "starting" and phase
            self._phase = phase or self._phase
            os.pwrite(self._file, f"{self._phase} {next(self._beats)}".ljust(48).encode(), 0)
            if just_started or time.monotonic() - self._armed_at > 1:  # arming the timer starts a thread
                self._armed_at = time.monotonic()
                dump_stacks_before(max(self._hang_minutes, START_MINUTES if self._phase == "starting" else 0))
