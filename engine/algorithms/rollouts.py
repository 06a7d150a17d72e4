"""Sampling groups of rewarded replies, and summing them up."""

from collections.abc import Sequence
from statistics import fmean, pstdev

import numpy as np

from rlctl.engine.algorithms.verbs import Rollout, Verbs
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.group import together
from rlctl.engine.trajectory import Key, Request
from rlctl.errors import RlctlError


async def roll_out(
    verbs: Verbs, prompts: Sequence[Prompt], key: Key, samples: int, max_tokens: int, temperature: float
) -> list[list[Rollout]]:
    """A group for each prompt. A reply is rewarded as soon as it ends, while the others go on."""

    async def one(place: int, sample: int) -> Rollout:
        prompt = prompts[place]
        request = Request(key._replace(prompt=place, sample=sample), prompt.tokens, max_tokens, temperature)
        trajectory = await verbs.sample(request)
        return Rollout(prompt, trajectory, await verbs.reward(prompt, trajectory))

    flat = await together(one(place, sample) for place in range(len(prompts)) for sample in range(samples))
    if all(rollout.score.error for rollout in flat):
        raise RlctlError(
            f"reward, at step {key.step}",
            f"all {len(flat)} replies failed to score. The first, for row {flat[0].prompt.row}:\n"
            f"{flat[0].score.error}",
            "Mend the reward, trying it with `rlctl grade --debug`. Then `rlctl resume RUN --reload-code`.",
        )
    return [flat[start : start + samples] for start in range(0, len(flat), samples)]


def summarise(groups: Sequence[Sequence[Rollout]]) -> dict[str, float]:
    """Figures over everything that was sampled. Replies whose reward failed are left out of the rewards'."""
    rollouts = [rollout for group in groups for rollout in group]
    scores = [rollout.score for rollout in rollouts]
    rewards = [score.reward for score in scores if score.reward is not None]
    lengths = [rollout.trajectory.response_length for rollout in rollouts]
    entropy = np.concatenate([rollout.trajectory.arrays["entropy"] for rollout in rollouts])
    parts: dict[str, list[float]] = {}
    for score in scores:
        for name, value in score.parts.items():
            parts.setdefault(name, []).append(value)
    return {
        "reward/mean": fmean(rewards),
        "reward/std": pstdev(rewards),
        "reward/errors": len(scores) - len(rewards),
        "reward/timeouts": sum(score.timed_out for score in scores),
        **{f"reward/parts/{name}": fmean(values) for name, values in parts.items()},
        "entropy": float(entropy.mean(dtype=np.float64)),
        "response_tokens/mean": fmean(lengths),
        "response_tokens/max": max(lengths),
        "truncated_fraction": fmean(rollout.trajectory.finish == "length" for rollout in rollouts),
    }


def reward_warnings(groups: Sequence[Sequence[Rollout]]) -> list[str]:
    failed = [rollout for group in groups for rollout in group if rollout.score.error]
    if not failed:
        return []
    first = failed[0]
    return [
        f"{len(failed)} replies failed to score. The first, for row {first.prompt.row}: {first.score.error}"
    ]
