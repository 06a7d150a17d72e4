"""Live progress: counts of the completions in a step, reported while the step is running."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.common.trajectory import Key
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.run import events

_SECONDS = 0.5


class Paused(Exception):
    """A step gave way to a pause before it had changed anything that a checkpoint holds."""


@dataclass
class Counts:
    """The completions of one step or one evaluation."""

    requested: int = 0
    scored: int = 0
    not_yet_requested: int = 0
    sampled_tokens: int = 0
    previews: list[Rollout] = field(default_factory=list)
    """The first completions to be scored, in that order."""


class ProgressReporter:
    """Implements `Progress` for algorithms, and writes progress events to the journal."""

    def __init__(self, recorder: Recorder, timer: StepTimer, decode: Callable[..., str]) -> None:
        self.counts = Counts()
        self.should_pause: Callable[[], bool] = lambda: False
        self._recorder = recorder
        self._timer = timer
        self._decode = decode
        self._step = 0
        self._prefetched: defaultdict[int, Counts] = defaultdict(Counts)
        self._round: events.Round | None = None

    def counts_of(self, key: Key) -> Counts:
        """Return the counts of the step that a completion belongs to, which may be a later step."""
        return self._prefetched[key.step] if key.step > self._step else self.counts

    def discard_prefetched(self) -> None:
        self._prefetched.clear()

    @property
    def announced_steps(self) -> int | None:
        """The run's length, if its algorithm has announced one."""
        return self._round.steps if self._round else None

    def announce(self, round: events.Round) -> None:
        if round != self._round:
            self._round = round
            self._recorder.write(round)
            self._recorder.log(f"step {round.step}: {round.describe()}")

    def report_scored(self, rollout: Rollout) -> None:
        counts = self.counts_of(rollout.trajectory.key)
        counts.scored += 1
        if counts.scored <= events.MAX_SAMPLES_SHOWN:
            counts.previews.append(rollout)

    def allow_pause(self, completions_left: int) -> None:
        self.counts.not_yet_requested = completions_left
        if self.should_pause():
            raise Paused

    @contextlib.asynccontextmanager
    async def reporting(self, step: int, *, eval: bool) -> AsyncIterator[None]:
        """Start the counts of a step or an evaluation, and report them until the block ends."""
        self._step = step
        self.counts = self._prefetched.pop(step, Counts())
        task = asyncio.create_task(self._report(step, eval, self.counts))
        try:
            yield
        finally:
            task.cancel()

    async def _report(self, step: int, eval: bool, counts: Counts) -> None:
        previous = None
        previews_sent = 0
        while True:
            await asyncio.sleep(_SECONDS)
            # A completion from a cache is scored without having been requested.
            total = max(counts.requested + counts.not_yet_requested, counts.scored)
            progress = events.Progress(step, eval, self._timer.current(), total, counts.scored)
            if progress != previous:
                with contextlib.suppress(OSError):  # the step itself meets a full disk soon enough
                    self._recorder.progress(progress, counts.previews[previews_sent:], self._decode)
                previous = progress
                previews_sent = len(counts.previews)
