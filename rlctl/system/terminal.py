"""Gives a job the user's terminal for progress bars. `client/jobs.py` filters the job's other output."""

import os
import sys
from typing import TextIO

VARIABLE = "RLCTL_TERMINAL_FD"
_inherited: list[TextIO] = []


def open_inherited() -> None:
    """In a job's process, open the terminal that `run_job` passed, and keep it from child processes."""
    descriptor = os.environ.pop(VARIABLE, "")
    if descriptor:
        os.set_inheritable(int(descriptor), False)
        _inherited.append(os.fdopen(int(descriptor), "w", errors="backslashreplace"))


def terminal() -> TextIO:
    """Return the stream for progress bars. Nothing is redacted or escaped here, so write no user's text."""
    return _inherited[0] if _inherited else sys.stderr
