"""Sampling groups of rewarded replies, and summing them up."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

import numpy as np

from rlctl.engine.algorithms.context import Groups, Rollout, StepOutput, TrainingContext
from rlctl.engine.algorithms.reward_errors import RewardErrors
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Key, Request
from rlctl.engine.data.prompts import Prompt


async def roll_out(
    context: TrainingContext,
    prompts: Sequence[Prompt],
    key: Key,
    samples: int,
    max_tokens: int,
    temperature: float,
) -> Groups:
    """Like `sample_groups`, but it is an error if no reply could be scored."""
    groups = await sample_groups(context, prompts, key, samples, max_tokens, temperature)
    require_a_score(flat(groups), key.step)
    return groups


async def sample_groups(
    context: TrainingContext,
    prompts: Sequence[Prompt],
    key: Key,
    samples: int,
    max_tokens: int,
    temperature: float,
) -> Groups:
    """A group for each prompt, numbered from `key.prompt`. A completion is rewarded as soon as it ends."""

    async def one(place: int, sample: int) -> Rollout:
        prompt = prompts[place]
        own_key = key._replace(prompt=key.prompt + place, sample=sample)
        request = Request(own_key, prompt.tokens, max_tokens, temperature)
        prompt, trajectory = await context.play(prompt, request)
        return Rollout(prompt, trajectory, await context.reward(prompt, trajectory))

    rollouts = await gather_or_cancel(
        one(place, sample) for place in range(len(prompts)) for sample in range(samples)
    )
    return [rollouts[start : start + samples] for start in range(0, len(rollouts), samples)]


def require_a_score(rollouts: Sequence[Rollout], step: int) -> None:
    if all(rollout.score.error for rollout in rollouts):
        raise RewardErrors().add(rollouts).failure(step, "in a batch")


def flat(groups: Groups) -> list[Rollout]:
    return [rollout for group in groups for rollout in group]


def varies(group: Sequence[Rollout]) -> bool:
    return len({one.score.reward for one in group if not one.score.error}) > 1


class Tally:
    """Figures over everything that was sampled. It holds no tokens, so it can sum up a whole data set."""

    def __init__(self) -> None:
        self._lists: defaultdict[str, list[float]] = defaultdict(list)
        self._counts = Counter[str]()
        self.errors = RewardErrors()
        self._timeouts, self._entropy, self._tokens = 0, 0.0, 0

    def add(self, groups: Groups) -> "Tally":
        self._lists["flat"] += [not varies(group) for group in groups]
        self.errors.add(flat(groups))
        for one in flat(groups):
            score, entropy = one.score, one.trajectory.arrays["entropy"]
            values = {"length": one.trajectory.response_length, "cut": one.trajectory.finish == "length"}
            parts = {f"reward/parts/{name}": value for name, value in score.parts.items()}
            self._counts.update(one.trajectory.counts)
            for name, value in {**values, **parts, "reward": score.reward}.items():
                self._lists[name] += [] if value is None else [value]
            self._timeouts += score.timed_out
            self._entropy = self._entropy + entropy.sum(dtype=np.float64)
            self._tokens = self._tokens + len(entropy)
        return self

    @property
    def metrics(self) -> dict[str, float]:
        """Replies whose reward failed are left out of the rewards'."""
        lists, rewards, turns = self._lists, self._lists["reward"], self._counts["episode/turns"]
        failures = {"reward/errors": self.errors.errors, "reward/timeouts": self._timeouts}
        return {
            **({"reward/mean": fmean(rewards), "reward/std": pstdev(rewards)} if rewards else {}),
            **(failures if rewards or self.errors.errors else {}),
            **({"zero_variance_fraction": fmean(lists["flat"])} if rewards else {}),
            **{name: fmean(values) for name, values in lists.items() if name.startswith("reward/parts/")},
            "entropy": float(self._entropy / self._tokens),
            "response_tokens/mean": fmean(lists["length"]),
            "response_tokens/max": max(lists["length"]),
            "truncated_fraction": fmean(lists["cut"]),
            **self._counts,
            **({"episode/turns": turns / len(lists["cut"])} if turns else {}),
        }


def step_output(groups: Groups, metrics: dict[str, float]) -> StepOutput:
    tally = Tally().add(groups)
    return StepOutput(tally.metrics | metrics, groups, errors=tally.errors)
