"""The verbs, carried out by a group of workers and a pool of reward processes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Completion, Floats, Key, Messages, Request, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.losses.base import Loss, Update
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.episodes import Episodes
from rlctl.engine.rollout.router import RolloutRouter
from rlctl.engine.sandbox.results import Result
from rlctl.engine.workers.group import WorkerGroup, holders, on_all
from rlctl.rewards.types import RewardInput, Score
from rlctl.run.events import CUT_SHORT, MOST_SHOWN, Round, Segment


class Paused(Exception):
    """A step gave way to a pause before it had changed anything that a checkpoint holds."""


@dataclass
class Counts:
    """Of a step or an evaluation."""

    asked: int = 0
    done: int = 0
    to_come: int = 0
    sampled_tokens: int = 0
    finished: list[Rollout] = field(default_factory=list)
    """The first replies to get their reward, in the order in which they got it."""


class DriverContext:
    def __init__(
        self,
        workers: WorkerGroup,
        samplers: RolloutRouter,
        rewards: RewardPool,
        renderer: Renderer,
        episodes: Episodes | None,
        record: Recorder,
        clock: StepTimer,
    ) -> None:
        self._workers, self._rewards, self._renderer, self._record = workers, rewards, renderer, record
        self._episodes, self.escape_special_tokens = episodes, renderer.escape_special_tokens
        self._samplers, self.clock = samplers, clock
        self._round: Round | None = None
        self.may_pause: Callable[[], bool] = bool
        self.counts, self._step, self._ahead = Counts(), 0, defaultdict[int, Counts](Counts)

    def begin(self, step: int) -> None:
        """Start the counts of a step or an evaluation, with whatever was sampled ahead for it."""
        self.counts, self._step = self._ahead.pop(step, Counts()), step

    def discard_ahead(self) -> None:
        self._ahead.clear()

    def _counts_of(self, key: Key) -> Counts:
        return self._ahead[key.step] if key.step > self._step else self.counts

    def text(self, tokens: list[int], *, special: bool = False) -> str:
        return self._renderer.decode(tokens, special=special)

    def completion_text(self, prompt: list[int], tokens: list[int]) -> str:
        return self._renderer.completion_text(prompt, tokens)

    def render(self, messages: Messages, prompt: Prompt) -> list[int] | None:
        try:
            return self._renderer(messages, prompt.tools)
        except Exception:  # a template can raise anything
            return None

    def case(self, prompt: Prompt, trajectory: Trajectory) -> RewardInput:
        truth, turns = prompt.truth, trajectory.counts.get("episode/turns")
        if turns and isinstance(truth.extra_info, dict):  # under verl's names; it counts the prompt as a turn
            more = {"num_turns": 2 * turns, "tool_rewards": trajectory.tool_rewards}
            truth = truth._replace(extra_info=truth.extra_info | more)
        return RewardInput(
            *(trajectory.text, truth, trajectory.response_length),
            finished=trajectory.finish not in CUT_SHORT,
            messages=prompt.messages,
            last_turn=max((one.end for one in trajectory.observations), default=0),
            earned=trajectory.earned,
        )

    def announce(self, round: Round) -> None:
        if round != self._round:
            self._round = round
            self._record.write(round)
            self._record.log(f"step {round.step}: {round.describe()}")

    @property
    def steps(self) -> int | None:
        """The run's length, if its algorithm has announced one."""
        return self._round.steps if self._round else None

    def check_in(self, replies_left: int) -> None:
        self.counts.to_come = replies_left
        if self.may_pause():
            raise Paused

    async def sync_weights(self) -> None:
        with self.clock.phase("sample"):
            await self._samplers.sync_weights()

    async def _turn(self, request: Request) -> Completion:
        with self.clock.phase("sample"):
            reply = await self._samplers.sample(request)
        self._counts_of(request.key).sampled_tokens += len(reply.tokens)
        return reply

    async def sample(self, request: Request) -> Trajectory:
        self._counts_of(request.key).asked += 1
        reply = await self._turn(request)
        own = Segment("model", reply.tokens, reply.version)
        arrays = {"sampler_logprob": reply.logprobs, "entropy": reply.entropy}
        segments = [Segment("prompt", request.prompt), own]
        text = self.completion_text(request.prompt, reply.tokens)
        return Trajectory(request.key, segments, reply.finish, arrays, text)

    async def play(self, prompt: Prompt, request: Request) -> tuple[Prompt, Trajectory]:
        if not self._episodes:
            return prompt, await self.sample(request)
        self._counts_of(request.key).asked += 1
        try:
            with self.clock.phase("tools"):
                return await self._episodes.play(prompt, request, self._turn)
        finally:
            self._samplers.end(request)

    async def run(self, code: str, stdin: str) -> Result:
        with self.clock.phase("reward"):
            return await self._rewards.sandbox.run(code, stdin)

    async def reward(self, prompt: Prompt, trajectory: Trajectory) -> Score:
        score = Score(None, error=trajectory.error)
        if not trajectory.error:
            with self.clock.phase("reward"):
                score = await self._rewards.score(self.case(prompt, trajectory))
        self.show(Rollout(prompt, trajectory, score))
        return score

    def show(self, rollout: Rollout) -> None:
        counts = self._counts_of(rollout.trajectory.key)
        counts.done += 1
        counts.finished += [rollout] * (counts.done <= MOST_SHOWN)

    async def score(self, model: str, trajectories: Sequence[Trajectory], temperature: float) -> list[Floats]:
        with self.clock.phase("score"):
            async with self._samplers.giving_way():
                group = holders(self._workers, model)
                shares = await _spread(group, "score", trajectories, model, temperature)
        return [logprobs for share in shares for logprobs in share]

    async def train(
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

    async def measure(self, trajectories: Sequence[Trajectory], loss: Loss) -> Update:
        return await self.train(trajectories, loss, None)

    async def update_ema(self, copy: str, share: float = 1.0) -> None:
        async with self._samplers.giving_way():
            await on_all(self._workers, "update_ema", copy, share)

    async def restart(self, copy: str | None) -> None:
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
