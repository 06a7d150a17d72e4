"""A server's processes: starting them, telling how they ended, and ending them."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlctl.system import processes

_TAG = "RLCTL_SERVER"


def end_leftovers(log: Path) -> None:
    """Those of an earlier server with this log, whose devices the next one needs."""
    processes.end_tagged(_TAG, str(log))


class ServerProcess:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], folder: Path, log: Path) -> None:
        """`folder` is removed when it ends."""
        self._log = log
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.well_until = self.logged()  # what it printed before this says nothing of why it ended
        own = {_TAG: str(log), "SPT_NOENV": "1"}  # setting a process's title would overwrite the tag
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("supervisor.py"), folder, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env={**variables, **own},
            start_new_session=True,
        )
        os.close(output)
        assert self._keeper.stdout
        self._news = self._keeper.stdout
        self.pid = int(self._news.readline() or 0)
        self._status: int | None = None

    def status(self) -> int | None:
        """None while it runs; minus the signal that ended it, if one did."""
        if self._status is None and self._keeper.poll() is not None:
            self._status = int(self._news.readline() or self._keeper.returncode)
        return self._status

    def logged(self) -> int:
        return self._log.stat().st_size

    def last_words(self) -> str:
        """Their beginning has the cause. After it, each request that was waiting adds a traceback."""
        with self._log.open("rb") as file:
            file.seek(self.well_until)
            return file.read(2**20).decode(errors="replace")

    def end(self) -> None:
        self._keeper.communicate()
        end_leftovers(self._log)
