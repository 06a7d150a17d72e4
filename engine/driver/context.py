"""The operations that algorithms call, carried out by the workers and the pool of reward processes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlctl.engine.algorithms.chat_text import ChatText, reward_input
from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Completion, Floats, Request, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.driver.progress import ProgressReporter
from rlctl.engine.losses.base import Loss, Update
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.episodes import Episodes
from rlctl.engine.rollout.router import RolloutRouter
from rlctl.engine.sandbox.results import Result
from rlctl.engine.workers.group import WorkerGroup, holders, on_all
from rlctl.rewards.types import Score
from rlctl.run.events import Segment


class DriverContext:
    """Implements `TrainingContext`."""

    def __init__(
        self,
        workers: WorkerGroup,
        samplers: RolloutRouter,
        rewards: RewardPool,
        chat: ChatText,
        episodes: Episodes | None,
        progress: ProgressReporter,
        clock: StepTimer,
    ) -> None:
        self._workers = workers
        self._samplers = samplers
        self._rewards = rewards
        self._chat = chat
        self._episodes = episodes
        self._progress = progress
        self.clock = clock

    async def sync_weights(self) -> None:
        with self.clock.phase("sample"):
            await self._samplers.sync_weights()

    async def _turn(self, request: Request) -> Completion:
        with self.clock.phase("sample"):
            reply = await self._samplers.sample(request)
        self._progress.counts_of(request.key).sampled_tokens += len(reply.tokens)
        return reply

    async def generate(self, request: Request) -> Trajectory:
        self._progress.counts_of(request.key).requested += 1
        reply = await self._turn(request)
        own = Segment("model", reply.tokens, reply.version)
        arrays = {"sampler_logprob": reply.logprobs, "entropy": reply.entropy}
        segments = [Segment("prompt", request.prompt), own]
        text = self._chat.completion_text(request.prompt, reply.tokens)
        return Trajectory(request.key, segments, reply.finish, arrays, text)

    async def generate_episode(self, prompt: Prompt, request: Request) -> tuple[Prompt, Trajectory]:
        if not self._episodes:
            return prompt, await self.generate(request)
        self._progress.counts_of(request.key).requested += 1
        try:
            with self.clock.phase("tools"):
                return await self._episodes.play(prompt, request, self._turn)
        finally:
            self._samplers.end(request)

    async def run_program(self, code: str, stdin: str) -> Result:
        with self.clock.phase("reward"):
            return await self._rewards.sandbox.run(code, stdin)

    async def reward(self, prompt: Prompt, trajectory: Trajectory) -> Score:
        score = Score(None, error=trajectory.error)
        if not trajectory.error:
            with self.clock.phase("reward"):
                score = await self._rewards.score(reward_input(prompt, trajectory))
        self._progress.report_scored(Rollout(prompt, trajectory, score))
        return score

    async def logprobs(
        self, model: str, trajectories: Sequence[Trajectory], temperature: float
    ) -> list[Floats]:
        with self.clock.phase("score"):
            async with self._samplers.giving_way():
                group = holders(self._workers, model)
                shares = await _spread(group, "score", trajectories, model, temperature)
        return [logprobs for share in shares for logprobs in share]

    async def train_step(
        self, trajectories: Sequence[Trajectory], loss: Loss, lr: float | None, model: str = "policy"
    ) -> Update:
        with self.clock.phase("score" if lr is None else "train"):
            async with self._samplers.giving_way(to_an_update=True):
                shares: list[Update] = await _spread(self._workers, "train", trajectories, loss, lr, model)
        sums: defaultdict[str, float] = defaultdict(float)
        arrays: defaultdict[str, list[Floats]] = defaultdict(list)
        for share in shares:
            for name, value in share.sums.items():
                sums[name] += value
            for name, values in share.arrays.items():
                arrays[name] += values
        logprobs = [values for share in shares for values in share.logprobs]
        return Update(shares[0].grad_norm, dict(sums), logprobs, dict(arrays))


class DriverWeights:
    """Implements `PolicyWeights`."""

    def __init__(self, workers: WorkerGroup, samplers: RolloutRouter) -> None:
        self._workers = workers
        self._samplers = samplers

    async def update_ema(self, copy: str, rate: float = 1.0) -> None:
        async with self._samplers.giving_way():
            await on_all(self._workers, "update_ema", copy, rate)

    async def reset(self, copy: str | None) -> None:
        async with self._samplers.giving_way(to_an_update=True):
            await on_all(self._workers, "restart", copy)
        self._samplers.outdate()

    async def fingerprint(self, model: str) -> str:
        async with self._samplers.giving_way():
            return str((await on_all(holders(self._workers, model), "fingerprint", model))[0])


async def _spread(
    group: WorkerGroup, method: str, trajectories: Sequence[Trajectory], *arguments: Any
) -> list[Any]:
    """Give each rank a run of neighbours with about as many tokens, so that groups stay together."""
    sizes = np.array([len(one.prompt) + one.response_length for one in trajectories], np.int64)
    even = np.searchsorted(sizes.cumsum() - sizes / 2, sizes.sum() * np.arange(group.size + 1) / group.size)
    starts = np.flatnonzero([*(not one.tied for one in trajectories), True])
    edges = starts[np.searchsorted(starts, even)]
    return await gather_or_cancel(
        group.call(rank, method, trajectories[edges[rank] : edges[rank + 1]], *arguments)
        for rank in range(group.size)
    )
