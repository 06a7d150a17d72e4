"""The verbs, carried out by a group of workers and a pool of reward processes."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from rlctl.engine.algorithms.verbs import Loss, Rollout, Update
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.group import Group, together
from rlctl.engine.rewards.graders import Case, Score
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.samplers.dispatch import Dispatcher
from rlctl.engine.trace import Stretch
from rlctl.engine.trajectory import Floats, Request, Trajectory
from rlctl.events import Segment

PHASES = ("train", "score", "sample", "reward", "other")


class Clock:
    """Splits wall time between phases. Where several overlap, the time goes to the first in `PHASES`."""

    def __init__(self, beat: Callable[[str], None]) -> None:
        self._beat = beat
        self._active = Counter({"other": 1})
        self._spent = dict.fromkeys(PHASES, 0.0)
        self._since = time.perf_counter()
        self._changes = [("other", time.time_ns())]

    def current(self) -> str:
        return next(phase for phase in PHASES if self._active[phase])

    def _settle(self) -> None:
        now = time.perf_counter()
        self._spent[self.current()] += now - self._since
        self._since = now

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._count(name, 1)
        try:
            yield
        finally:
            self._count(name, -1)

    def _count(self, name: str, change: int) -> None:
        self._settle()
        self._active[name] += change
        if (phase := self.current()) != self._changes[-1][0]:
            self._changes.append((phase, time.time_ns()))
        self._beat(phase)

    def stretches(self) -> list[Stretch]:
        """The phases since the last lap, in order."""
        changes = pairwise([*self._changes, ("", time.time_ns())])
        return [Stretch(phase, start, end) for (phase, start), (_, end) in changes]

    def lap(self) -> dict[str, float]:
        """The seconds in each phase since the last lap."""
        self._settle()
        self._changes = [(self.current(), time.time_ns())]
        spent, self._spent = self._spent, dict.fromkeys(PHASES, 0.0)
        return spent


class LiveVerbs:
    def __init__(
        self, workers: Group, rewards: RewardPool, tokenizer: Any, beat: Callable[[str], None]
    ) -> None:
        self._workers, self._rewards, self._tokenizer = workers, rewards, tokenizer
        self._dispatcher = Dispatcher(workers)
        self.clock = Clock(beat)
        self.version = 0
        """The number of steps that the weights have been trained."""
        self.asked = 0
        self.finished: list[Rollout] = []
        """The replies that have their reward, in the order in which they got it."""

    def text(self, tokens: list[int], *, special: bool = False) -> str:
        text = self._tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return str(text)

    async def sample(self, request: Request) -> Trajectory:
        self.asked += 1
        with self.clock.phase("sample"):
            reply = await self._dispatcher.sample(request)
        segments = [Segment("prompt", request.prompt), Segment("model", reply.tokens, self.version)]
        arrays = {"sampler_logprob": reply.logprobs, "entropy": reply.entropy}
        return Trajectory(request.key, segments, reply.finish, arrays, self.text(reply.tokens))

    async def reward(self, prompt: Prompt, trajectory: Trajectory) -> Score:
        with self.clock.phase("reward"):
            thinking = self.text(prompt.tokens[-12:], special=True).rstrip().endswith("<think>")
            finished = trajectory.finish == "stop"
            case = Case(trajectory.text, prompt.truth, trajectory.response_length, finished, thinking)
            self.finished.append(Rollout(prompt, trajectory, score := await self._rewards.score(case)))
            return score

    async def score(self, model: str, trajectories: Sequence[Trajectory], temperature: float) -> list[Floats]:
        with self.clock.phase("score"):
            shares = await self._spread("score", trajectories, model, temperature)
        return [logprobs for share in shares for logprobs in share]

    async def train(self, trajectories: Sequence[Trajectory], loss: Loss, lr: float) -> Update:
        with self.clock.phase("train"):
            shares: list[Update] = await self._spread("train", trajectories, loss, lr)
        names = dict.fromkeys(name for share in shares for name in share.sums)
        sums = {name: sum(share.sums.get(name, 0.0) for share in shares) for name in names}
        return Update(
            shares[0].grad_norm, sums, [logprobs for share in shares for logprobs in share.logprobs]
        )

    async def _spread(self, method: str, trajectories: Sequence[Trajectory], *arguments: Any) -> list[Any]:
        """Give each rank a run of neighbours with about as many tokens, so that groups stay together."""
        ranks = self._workers.size
        sizes = np.array([len(one.prompt) + one.response_length for one in trajectories], np.int64)
        edges = np.searchsorted(sizes.cumsum() - sizes / 2, sizes.sum() * np.arange(ranks + 1) / ranks)
        return await together(
            self._workers.call(rank, method, trajectories[edges[rank] : edges[rank + 1]], *arguments)
            for rank in range(ranks)
        )
