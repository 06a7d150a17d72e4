"""Measures how much of a step's time each phase takes."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

from rlctl.engine.profiling.trace import PhaseSpan
from rlctl.run import events

PHASES = (*events.PHASES, "other")


class StepTimer:
    """Splits wall time between phases. Where several overlap, the time goes to the first in `PHASES`."""

    def __init__(self, beat: Callable[[str], None]) -> None:
        self._beat = beat
        self._active = Counter({"other": 1})
        self._spent = dict.fromkeys(PHASES, 0.0)
        self._since = time.perf_counter()
        self._changes = [("other", time.time_ns())]

    def current(self) -> str:
        return next(phase for phase in PHASES if self._active[phase])

    def _accumulate(self) -> None:
        now = time.perf_counter()
        self._spent[self._changes[-1][0]] += now - self._since
        self._since = now

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._change_active(name, 1)
        try:
            yield
        finally:
            self._change_active(name, -1)

    def _change_active(self, name: str, change: int) -> None:
        self._accumulate()
        self._active[name] += change
        phase = self.current()
        if phase != self._changes[-1][0]:
            self._changes.append((phase, time.time_ns()))
        self._beat(phase)

    def phase_spans(self) -> list[PhaseSpan]:
        """Return the phases since the last lap, in order."""
        changes = pairwise([*self._changes, ("", time.time_ns())])
        return [PhaseSpan(phase, start, end) for (phase, start), (_, end) in changes]

    def lap(self) -> dict[str, float]:
        """Return the seconds in each phase since the last lap."""
        self._accumulate()
        self._changes = [(self.current(), time.time_ns())]
        spent, self._spent = self._spent, dict.fromkeys(PHASES, 0.0)
        return spent
