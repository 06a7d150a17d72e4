"""The results that both the local and the remote sandbox return."""

import re
from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

_ADDRESS = re.compile(r"(?<= at )0x[0-9a-f]{6,}(?=>)")


class SandboxDown(Exception):
    """The sandbox failed, which says nothing about the program."""


class ProgramResult(NamedTuple):
    stdout: str
    stderr: str
    status: int
    """The exit status, or minus the signal that ended the program."""
    limit: Literal["", "time", "output"] = ""
    """The limit that ended the program, if any."""

    @property
    def failure(self) -> str:
        """A description of how the program failed, or "" if it succeeded."""
        if self.limit:
            return f"it passed the {self.limit} limit"
        if not self.status:
            return ""
        ending = f"exit status {self.status}" if self.status > 0 else f"signal {-self.status}"
        return excerpt(mask_addresses(self.stderr.strip().rpartition("\n")[2])) or f"it ended with {ending}"


class Verdict(NamedTuple):
    """The outcome of one test. `failure` is None if the test passed."""

    test: str
    failure: str | None
    timed_out: bool = False


def mask_addresses(text: str) -> str:
    """Mask objects' memory addresses, which differ from run to run."""
    return _ADDRESS.sub("0x...", text)


def excerpt(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


RunProgram = Callable[[str, str], Awaitable[ProgramResult]]
"""Runs Python source in the sandbox with the given stdin. It may raise `SandboxDown`."""
