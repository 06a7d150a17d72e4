"""Generates groups of scored completions, and computes their metrics."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev

import numpy as np

from rlctl.config.recipe import Recipe
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.algorithms.context import Groups, Rollout, TrainingContext
from rlctl.engine.algorithms.reward_errors import RewardErrors
from rlctl.engine.algorithms.step import StepOutput
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Key, Request
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.types import Score


def rollout_request(recipe: Recipe, key: Key, prompt: Prompt, sampling: Sampling) -> Request:
    """Ask for a completion within the recipe's limits: those of `[eval]`, if the key is an evaluation's."""
    is_eval = key.purpose == "evaluate"
    max_tokens = recipe.eval_response_tokens if is_eval else recipe.rollout.max_response_tokens
    return Request(key, prompt.tokens, max_tokens, sampling, stop=tuple(recipe.rollout.stop))


async def generate_groups(
    context: TrainingContext,
    recipe: Recipe,
    prompts: Sequence[Prompt],
    key: Key,
    samples: int,
    sampling: Sampling,
) -> Groups:
    """Generate a group for each prompt, numbered from `key.prompt`.

    A completion is scored as it ends, or if a reward takes whole groups, as its group ends.
    """

    async def roll_out(prompt: Prompt, key: Key) -> Rollout:
        request = rollout_request(recipe, key, prompt, sampling)
        prompt, trajectory = await context.generate_episode(prompt, request)
        score = Score(None) if context.scores_groups else await context.reward(prompt, trajectory)
        return Rollout(prompt, trajectory, score)

    async def roll_out_group(prompt: Prompt, key: Key) -> list[Rollout]:
        keys = [key._replace(sample=sample) for sample in range(samples)]
        group = await gather_or_cancel(roll_out(prompt, key) for key in keys)
        await score_where(context, [group], lambda rollout: True)
        return group

    if context.scores_groups:
        numbered = enumerate(prompts, key.prompt)
        return await gather_or_cancel(roll_out_group(row, key._replace(prompt=at)) for at, row in numbered)
    rollouts = await gather_or_cancel(
        roll_out(prompt, key._replace(prompt=index, sample=sample))
        for index, prompt in enumerate(prompts, key.prompt)
        for sample in range(samples)
    )
    return [rollouts[start : start + samples] for start in range(0, len(rollouts), samples)]


async def score_where(context: TrainingContext, groups: Groups, is_due: Callable[[Rollout], bool]) -> None:
    """Score the completions that are due. A reward that takes whole groups gets their groups again."""

    async def score(rollout: Rollout) -> None:
        rollout.score = await context.reward(rollout.prompt, rollout.trajectory)

    async def score_group(group: list[Rollout]) -> None:
        for rollout, result in zip(group, await context.reward_group(group), strict=True):
            rollout.score = result

    if context.scores_groups:
        await gather_or_cancel(score_group(group) for group in groups if any(map(is_due, group)))
    else:
        await gather_or_cancel(map(score, filter(is_due, flatten(groups))))


def require_a_score(rollouts: Sequence[Rollout], step: int) -> None:
    if all(rollout.score.error for rollout in rollouts):
        raise RewardErrors().add(rollouts).failure(step, "in a batch")


def flatten(groups: Groups) -> list[Rollout]:
    return [rollout for group in groups for rollout in group]


def without_errors(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Leave out the completions whose reward failed, and those to which no reward applies."""
    return [rollout for rollout in rollouts if not (rollout.score.error or rollout.score.unscored)]


def rewards_vary(group: Sequence[Rollout]) -> bool:
    return len({rollout.score.reward for rollout in without_errors(group)}) > 1


class RolloutStats:
    """Accumulates the metrics of completions. It holds no tokens, so it can cover a whole data set."""

    def __init__(self) -> None:
        self.errors = RewardErrors()
        self._zero_variance: list[bool] = []
        self._rewards: list[float] = []
        self._reward_parts: defaultdict[str, list[float]] = defaultdict(list)
        self._source_rewards: defaultdict[str, list[float]] = defaultdict(list)
        self._lengths: list[int] = []
        self._episode_counts = Counter[str]()
        self._truncated = self._timeouts = self._unscored = self._tokens = 0
        self._entropy = 0.0

    def add(self, groups: Groups) -> "RolloutStats":
        self._zero_variance += [not rewards_vary(group) for group in groups]
        self.errors.add(flatten(groups))
        for rollout in flatten(groups):
            score, trajectory = rollout.score, rollout.trajectory
            if score.reward is not None:
                self._rewards.append(score.reward)
                if source := rollout.prompt.origin.logged_as:
                    self._source_rewards[source].append(score.reward)
            for name, value in score.parts.items():
                self._reward_parts[name].append(value)
            if score.timed_out:
                self._timeouts += 1
            if score.unscored:
                self._unscored += 1
            if trajectory.finish == "length":
                self._truncated += 1
            self._lengths.append(trajectory.response_length)
            self._episode_counts.update(trajectory.counts)
            self._entropy += float(trajectory.arrays["entropy"].sum(dtype=np.float64))
            self._tokens += len(trajectory.arrays["entropy"])
        return self

    @property
    def metrics(self) -> dict[str, float]:
        """The reward metrics leave out the completions that have no reward."""
        metrics: dict[str, float] = {}
        if self._rewards:
            metrics |= {"reward/mean": fmean(self._rewards), "reward/std": pstdev(self._rewards)}
        if self._rewards or self.errors.errors:
            metrics |= {"reward/errors": self.errors.errors, "reward/timeouts": self._timeouts}
        if self._unscored:
            metrics["reward/unscored"] = self._unscored
        if self._rewards:
            metrics["zero_variance_fraction"] = fmean(self._zero_variance)
        metrics |= {f"reward/parts/{name}": fmean(values) for name, values in self._reward_parts.items()}
        metrics |= {f"reward/sources/{name}": fmean(values) for name, values in self._source_rewards.items()}
        metrics |= {
            "entropy": self._entropy / max(self._tokens, 1),
            "response_tokens/mean": fmean(self._lengths),
            "response_tokens/max": max(self._lengths),
            "truncated_fraction": self._truncated / len(self._lengths),
            **self._episode_counts,
        }
        for name in ("episode/turns", "episode/sequences"):
            if metrics.get(name):
                metrics[name] /= len(self._lengths)
        return metrics


def step_output(groups: Groups, metrics: dict[str, float]) -> StepOutput:
    """Combine a step's own metrics with those of its completions."""
    stats = RolloutStats().add(groups)
    return StepOutput(stats.metrics | metrics, groups, errors=stats.errors)
