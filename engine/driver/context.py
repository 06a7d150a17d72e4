"""The operations that algorithms call, carried out by the workers and the pool of reward processes."""

from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np

from rlctl.config.recipe import Recipe
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.algorithms.chat_text import ChatText
from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Completion, Floats, Request, Sample, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.driver.progress import ProgressReporter
from rlctl.engine.driver.reward_inputs import RewardInputs
from rlctl.engine.losses.base import Loss, Update, total_expert_load
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.agents.runner import AgentRunner
from rlctl.engine.rollout.episodes import EpisodeRunner
from rlctl.engine.rollout.router import RolloutRouter
from rlctl.engine.sandbox.results import ProgramResult
from rlctl.engine.workers.interface import Worker
from rlctl.engine.workers.rpc import R
from rlctl.engine.workers.run_workers import RunWorkers
from rlctl.engine.workers.train_worker import TrainWorker
from rlctl.rewards.types import RewardInput, Score
from rlctl.run.events import Segment


class DriverContext:
    """Implements `TrainingContext`."""

    def __init__(
        self,
        workers: RunWorkers,
        router: RolloutRouter,
        rewards: RewardPool,
        reward_inputs: RewardInputs,
        chat: ChatText,
        episodes: Callable[[Sample], EpisodeRunner | AgentRunner | None],
        progress: ProgressReporter,
        timer: StepTimer,
        recipe: Recipe,
    ) -> None:
        self._workers = workers
        self._scorers = recipe.scorers
        self._context_ranks = recipe.train.context_parallel
        self._router = router
        self._rewards = rewards
        self._reward_inputs = reward_inputs
        self.scores_groups = rewards.scores_groups
        self._chat = chat
        self._episodes = episodes(self._generate_turn)
        self._progress = progress
        self._timer = timer

    async def sync_weights(self) -> None:
        with self._timer.phase("sample"):
            await self._router.sync_weights()

    async def _generate_turn(self, request: Request) -> Completion:
        with self._timer.phase("sample"):
            completion = await self._router.sample(request)
        self._progress.counts_of(request.key).sampled_tokens += len(completion.tokens)
        return completion

    async def generate(self, request: Request) -> Trajectory:
        self._progress.counts_of(request.key).requested += 1
        return self._trajectory(request, await self._generate_turn(request))

    async def probe(self, request: Request) -> Trajectory:
        with self._timer.phase("sample"):
            return self._trajectory(request, await self._router.probe(request))

    def _trajectory(self, request: Request, completion: Completion) -> Trajectory:
        arrays = {"sampler_logprob": completion.logprobs, "entropy": completion.entropy}
        segments = [Segment("prompt", request.prompt), completion.segment]
        text = self._chat.completion_text(request.prompt, completion.tokens)
        return Trajectory(request.key, segments, completion.finish, arrays, text)

    async def generate_episode(self, prompt: Prompt, request: Request) -> tuple[Prompt, Trajectory]:
        if not self._episodes:
            return prompt, await self.generate(request)
        self._progress.counts_of(request.key).requested += 1
        try:
            with self._timer.phase("tools"):
                return await self._episodes.play(prompt, request)
        finally:
            self._router.end_episode(request)

    async def run_program(self, code: str, stdin: str) -> ProgramResult:
        with self._timer.phase("reward"):
            return await self._rewards.sandbox.run(code, stdin)

    async def reward(self, prompt: Prompt, trajectory: Trajectory) -> Score:
        score = Score(None, error=trajectory.error)
        if not trajectory.error:
            with self._timer.phase("reward"):
                score = await self._rewards.score(self.reward_input(prompt, trajectory))
        self._progress.report_scored(Rollout(prompt, trajectory, score))
        return score

    async def reward_group(self, group: Sequence[Rollout]) -> list[Score]:
        played = [rollout for rollout in group if not rollout.trajectory.error]
        with self._timer.phase("reward"):
            samples = [self.reward_input(rollout.prompt, rollout.trajectory) for rollout in played]
            computed = iter(await self._rewards.score_group(samples) if samples else [])
        scores = []
        for rollout in group:
            error = rollout.trajectory.error
            scores.append(Score(None, error=error) if error else next(computed))
            self._progress.report_scored(Rollout(rollout.prompt, rollout.trajectory, scores[-1]))
        return scores

    def reward_input(self, prompt: Prompt, trajectory: Trajectory) -> RewardInput:
        return self._reward_inputs(prompt, trajectory)

    async def logprobs(
        self, model: str, trajectories: Sequence[Trajectory], sampling: Sampling
    ) -> list[Floats]:
        sequences, counts = _sequences_of(trajectories)
        with self._timer.phase("score"):
            async with self._router.trainers_turn():
                group = self._workers.scoring_group(model)
                shares = await _call_with_shares(
                    lambda rank, share: group.call(rank, Worker.score, share, model, sampling),
                    sequences,
                    group.size,
                    1 if model in self._scorers else self._context_ranks,
                )
        return _by_episode([logprobs for share in shares for logprobs in share], counts)

    async def train_step(
        self, trajectories: Sequence[Trajectory], loss: Loss, lr: float | None, model: str = "policy"
    ) -> Update:
        sequences, counts = _sequences_of(trajectories)
        with self._timer.phase("score" if lr is None else "train"):
            async with self._router.trainers_turn(updates_weights=True):
                if model == "policy" and lr is not None:
                    self._router.mark_changing()
                trainers = self._workers.trainers
                shares = await _call_with_shares(
                    lambda rank, share: trainers.call(rank, TrainWorker.train, share, loss, lr, model),
                    sequences,
                    trainers.size,
                    self._context_ranks,
                )
        sums: defaultdict[str, float] = defaultdict(float)
        arrays: defaultdict[str, list[Floats]] = defaultdict(list)
        for share in shares:
            for name, value in share.sums.items():
                sums[name] += value
            for name, values in share.arrays.items():
                arrays[name] += values
        logprobs = _by_episode([values for share in shares for values in share.logprobs], counts)
        joined = {name: _by_episode(values, counts) for name, values in arrays.items()}
        return Update(shares[0].grad_norm, dict(sums), logprobs, joined, total_expert_load(shares))


class DriverWeights:
    """Implements `PolicyWeights`."""

    def __init__(self, workers: RunWorkers, router: RolloutRouter) -> None:
        self._workers = workers
        self._router = router

    async def update_ema(self, copy: str, rate: float = 1.0) -> None:
        async with self._router.trainers_turn():
            await self._workers.trainers.call_all(TrainWorker.update_ema, copy, rate)

    async def reset(self, copy: str | None) -> None:
        async with self._router.trainers_turn(updates_weights=True):
            await self._workers.trainers.call_all(TrainWorker.reset_optimizer, copy)
        self._router.mark_stale()

    async def fingerprint(self, model: str) -> str:
        async with self._router.trainers_turn():
            fingerprints = await self._workers.scoring_group(model).call_all(Worker.fingerprint, model)
        return fingerprints[0]


def _sequences_of(trajectories: Sequence[Trajectory]) -> tuple[list[Trajectory], list[int]]:
    """Return the sequences of all episodes, and how many each episode has."""
    episodes = [trajectory.sequences for trajectory in trajectories]
    return [sequence for sequences in episodes for sequence in sequences], list(map(len, episodes))


def _by_episode(arrays: Sequence[Floats], counts: Sequence[int]) -> list[Floats]:
    """Join the arrays of each episode's sequences."""
    remaining = iter(arrays)
    return [np.concatenate([np.zeros(0, np.float32), *islice(remaining, count)]) for count in counts]


async def _call_with_shares(
    call: Callable[[int, Sequence[Trajectory]], Coroutine[Any, Any, R]],
    trajectories: Sequence[Trajectory],
    ranks: int,
    context_ranks: int,
) -> list[R]:
    """Call each rank with its share, and return a result for each share.

    `context_ranks` consecutive ranks work on one share together, and all return the same result.
    """
    shares = _split(trajectories, ranks // context_ranks)
    results = await gather_or_cancel(call(rank, shares[rank // context_ranks]) for rank in range(ranks))
    return results[::context_ranks]


def _split(trajectories: Sequence[Trajectory], ranks: int) -> list[Sequence[Trajectory]]:
    """Give each rank consecutive trajectories with about as many tokens, so that groups stay together."""
    sizes = np.array([len(item.prompt) + item.response_length for item in trajectories], np.int64)
    even_cuts = np.searchsorted(sizes.cumsum() - sizes / 2, sizes.sum() * np.arange(ranks + 1) / ranks)
    allowed_cuts = np.flatnonzero([not trajectory.tied for trajectory in trajectories] + [True])
    cuts = allowed_cuts[np.searchsorted(allowed_cuts, even_cuts)]
    return [trajectories[start:end] for start, end in pairwise(cuts)]
