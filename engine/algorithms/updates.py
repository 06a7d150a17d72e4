"""A step's updates on the replies that it sampled: mini-batches, the learning rate, and their figures."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from rlctl.config.algorithms.policy_gradient import PolicyGradientSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Rollout, TrainingContext
from rlctl.engine.common.trajectory import Floats, Trajectory
from rlctl.engine.losses.advantages import token_weights
from rlctl.engine.losses.base import Loss, Update


async def update_policy(
    context: TrainingContext,
    recipe: Recipe,
    step: int,
    rollouts: list[Rollout],
    loss: Loss,
    is_needed: Callable[[Rollout], bool] = bool,
    *,
    lr: float,
) -> dict[str, float]:
    """Train the policy, and return the metrics. A reply that is not needed counts in the weights only."""
    settings, temperature = recipe.algorithm, recipe.rollout.temperature
    if not rollouts:  # there is no batch to take a step on
        return summarise_updates([Update(0.0, {}, [])]) | {"lr": lr}
    batches = [list(filter(is_needed, batch)) for batch in mini_batches(recipe, rollouts)]
    first, later = batches[0], [one for batch in batches[1:] for one in batch]
    if isinstance(settings, PolicyGradientSettings) and settings.kl_coef and settings.kl_in == "loss":
        for batch in batches:
            await add_scores(context, "reference", "reference_logprob", batch, temperature)
    for batch in batches[1:]:  # the first update's own forward pass is at the sampling weights
        await add_scores(context, "policy", "old_logprob", batch, temperature)
    updates = [await context.train([one.trajectory for one in batch], loss, lr) for batch in batches]

    for batch, update in zip(batches, updates, strict=True):
        keep_arrays(batch, update)
    old = updates[0].logprobs + [one.trajectory.arrays["old_logprob"] for one in later]
    forwarded, metrics = [one.trajectory for one in first + later], summarise_updates(updates) | {"lr": lr}
    if not recipe.rollout.max_staleness_steps:
        return metrics | logprob_gap(forwarded, old)
    fresh = [index for index, one in enumerate(forwarded) if one.oldest_version == step - 1]
    ages = [step - 1 - one.trajectory.oldest_version for one in rollouts]
    metrics |= {"staleness/mean": fmean(ages), "staleness/max": max(ages)}
    return metrics | logprob_gap([forwarded[index] for index in fresh], [old[index] for index in fresh])


def mini_batches(recipe: Recipe, rollouts: list[Rollout]) -> list[list[Rollout]]:
    """Runs of neighbours. Each token is given its `weight` in its mini-batch's loss."""
    count, settings = min(recipe.train.updates_per_step, len(rollouts)), recipe.algorithm
    aggregation = settings.aggregation if isinstance(settings, PolicyGradientSettings) else "token_mean"
    batches = [
        rollouts[a:b] for a, b in pairwise(len(rollouts) * index // count for index in range(count + 1))
    ]
    for batch in batches:
        lengths = [one.trajectory.sampled_count for one in batch]
        weights = token_weights(aggregation, lengths, recipe.rollout.max_response_tokens)
        for one, weight in zip(batch, weights, strict=True):
            one.trajectory = one.trajectory.with_arrays(weight=weight)
    return batches


async def add_scores(
    context: TrainingContext, model: str, name: str, rollouts: Sequence[Rollout], temperature: float
) -> None:
    scores = await context.score(model, [one.trajectory for one in rollouts], temperature)
    for one, score in zip(rollouts, scores, strict=True):
        one.trajectory = one.trajectory.with_arrays(**{name: score})


def keep_arrays(rollouts: Sequence[Rollout], update: Update) -> None:
    for index, one in enumerate(rollouts):
        one.trajectory = one.trajectory.with_arrays(
            **{name: all[index] for name, all in update.arrays.items()}
        )


def summarise_updates(updates: Sequence[Update]) -> dict[str, float]:
    """`loss` and `grad_norm` are means over updates; the loss's other sums, over the tokens forwarded."""
    tokens = sum(len(logprobs) for update in updates for logprobs in update.logprobs)
    names = dict.fromkeys(name for update in updates for name in update.sums if name != "loss")
    return {
        "loss": fmean(update.sums.get("loss", 0.0) for update in updates),
        "grad_norm": fmean(update.grad_norm for update in updates),
        "skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
        "trained_tokens": tokens,
        **{name: sum(update.sums.get(name, 0.0) for update in updates) / tokens for name in names},
    }


def logprob_gap(trajectories: Sequence[Trajectory], logprobs: Sequence[Floats]) -> dict[str, float]:
    """How far the trainer is from the sampler at the same weights. A NaN stays a NaN."""
    if not trajectories:
        return {}
    sampled = np.concatenate([trajectory.arrays["sampler_logprob"] for trajectory in trajectories])
    gap = np.abs(np.concatenate(logprobs) - sampled)
    return {
        "logprob_gap/max": float(gap.max()),
        "logprob_gap/mean": float(gap.mean(dtype=np.float64)),
        "logprob_gap/tokens": len(gap),
    }
