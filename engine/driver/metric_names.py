"""Limits the number of distinct metrics that a run records, over all its attempts."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from rlctl.config.schema.metrics import matches
from rlctl.errors import RlctlError, too_new
from rlctl.system.files import write_atomically

MAX_NAMES = 2000
_FORMAT = 1
_BY_GROUP = "eval/by/*"  # `check` limits these, from the rows


class _Stored(msgspec.Struct):
    first_steps: dict[str, int]
    format: int = _FORMAT


class MetricNames:
    def __init__(self, path: Path | None) -> None:
        """The names are stored in `path` for the next attempt."""
        self._path = path
        self._first_steps: dict[str, int] = {}
        if path and path.exists():
            stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
            if stored.format != _FORMAT:
                raise too_new(path)
            self._first_steps = stored.first_steps

    def admit(self, step: int, names: Iterable[str]) -> None:
        """Count a step's names, or refuse all of them if they take the run past the limit."""
        new = [name for name in names if name not in self._first_steps and not matches(name, _BY_GROUP)]
        if not new:
            return
        count = len(self._first_steps) + len(new)
        if count > MAX_NAMES:
            raise RlctlError(
                f"metrics, at step {step}",
                f"the run would have {count:,} different metrics, and the limit is {MAX_NAMES:,}. "
                f"{len(new):,} are new in this step, such as {new[len(new) // 2]!r}",
                "Have rewards and plug-ins return the same few keys each time. "
                "Then `rlctl resume RUN --reload-code`.",
            )
        self._store(self._first_steps | dict.fromkeys(new, step))

    def rewind(self, step: int) -> None:
        """Forget the names that first appeared at `step` or later, since those steps are being replaced."""
        earlier = {name: first for name, first in self._first_steps.items() if first < step}
        if earlier != self._first_steps:
            self._store(earlier)

    def _store(self, first_steps: dict[str, int]) -> None:
        self._first_steps = first_steps
        if self._path:
            write_atomically(self._path, msgspec.json.encode(_Stored(first_steps)))
