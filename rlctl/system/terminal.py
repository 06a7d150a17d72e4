"""The user's terminal, for a job's progress bars. All else that a job prints is filtered by `jobs.py`."""

import os
import sys
from typing import TextIO

VARIABLE = "RLCTL_TERMINAL_FD"
_handed_over: list[TextIO] = []


def take_over() -> None:
    """In a job's process, open the terminal that `run_job` passed, and keep it from child processes."""
    descriptor = os.environ.pop(VARIABLE, "")
    if descriptor:
        os.set_inheritable(int(descriptor), False)
        _handed_over.append(os.fdopen(int(descriptor), "w", errors="backslashreplace"))


def terminal() -> TextIO:
    """Where to draw a progress bar. Nothing is redacted or escaped here, so write no text of a user's."""
    return _handed_over[0] if _handed_over else sys.stderr
