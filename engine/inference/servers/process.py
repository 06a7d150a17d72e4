"""A server's processes: starting them, telling how they ended, and ending them."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlctl.system import processes

_TAG = "RLCTL_SERVER"


def end_leftovers(log: Path) -> None:
    """End the processes of an earlier server with this log, whose devices the next server needs."""
    processes.end_tagged(_TAG, str(log))


class ServerProcess:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], folder: Path, log: Path) -> None:
        """Start the server under its supervisor, which removes `folder` when the server ends."""
        self._log = log
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.healthy_until = self.log_size()
        """An offset in the log. What the server printed before it says nothing of why the server ended."""
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("supervisor.py"), folder, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env={**variables, _TAG: str(log), "SPT_NOENV": "1"},  # or setproctitle would overwrite the tag
            start_new_session=True,
        )
        os.close(output)
        assert self._supervisor.stdout
        self._reports = self._supervisor.stdout
        self.pid = int(self._reports.readline() or 0)
        self._status: int | None = None

    def status(self) -> int | None:
        """Return the exit status, which is negative for a signal, or None while the server runs."""
        if self._status is None and self._supervisor.poll() is not None:
            self._status = int(self._reports.readline() or self._supervisor.returncode)
        return self._status

    def log_size(self) -> int:
        return self._log.stat().st_size

    def failure_output(self) -> str:
        """Return the start of the output since the server was last healthy. The cause of a crash comes first,
        and then each waiting request adds a traceback."""
        with self._log.open("rb") as file:
            file.seek(self.healthy_until)
            return file.read(2**20).decode(errors="replace")

    def end(self) -> None:
        self._supervisor.communicate()
        end_leftovers(self._log)
