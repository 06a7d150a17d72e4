"""The optimizer steps that an on-policy algorithm takes on its completions, and their metrics."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.config.algorithms.policy_gradient import Aggregation
from rlctl.config.recipe import Recipe
from rlctl.config.schema.sampling import UNMODIFIED, Sampling
from rlctl.engine.algorithms.context import Rollout, TrainingContext
from rlctl.engine.algorithms.logprob_gap import logprob_gap
from rlctl.engine.algorithms.rollouts import flatten
from rlctl.engine.algorithms.step import Step
from rlctl.engine.common.trajectory import Trajectory
from rlctl.engine.losses.advantages import token_weights
from rlctl.engine.losses.base import BALANCING_LOSS, Loss, Update, total_expert_load


async def update_policy(
    context: TrainingContext,
    step: Step[AlgorithmSettings],
    rollouts: list[Rollout],
    loss: Loss,
    learning_rates: Sequence[float],
    *,
    aggregation: Aggregation = "token_mean",
    needs_reference: bool = False,
    has_gradient: Callable[[Rollout], bool] = lambda rollout: True,
    is_masked: Callable[[Rollout], bool] = lambda rollout: False,
) -> dict[str, float]:
    """Take an optimizer step on each mini-batch, in each epoch, and return the metrics.

    A completion without a gradient skips the forward pass, but still counts in the loss's denominator. A
    masked completion counts there as having no tokens.
    """
    if not rollouts:
        return summarize_updates([Update(0.0, {}, [])]) | {"lr": learning_rates[0]}
    sampling = step.recipe.rollout.scored_sampling
    batches = [
        [rollout for rollout in batch if has_gradient(rollout) and not is_masked(rollout)]
        for batch in mini_batches(step.recipe, rollouts, aggregation, is_masked)
    ]
    if needs_reference:
        for batch in batches:
            await add_logprobs(context, "reference", "reference_logprob", batch, sampling)
    for batch in batches[1:]:  # the first update's own forward pass is at the sampling weights
        await add_logprobs(context, "policy", "old_logprob", batch, sampling)
    updates: list[Update] = []
    for epoch in range(step.recipe.train.epochs_per_step):
        if epoch == 1:
            for rollout, logprobs in zip(batches[0], updates[0].logprobs, strict=True):
                rollout.add_arrays(old_logprob=logprobs)
        for batch in batches:
            updates.append(
                await context.train_step(trajectories_of(batch), loss, learning_rates[len(updates)])
            )

    for batch, update in zip(batches, updates[: len(batches)], strict=True):
        add_update_arrays(batch, update)
    metrics = summarize_updates(updates) | {"lr": learning_rates[0]}
    trained = trajectories_of(flatten(batches))
    later = trained[len(batches[0]) :]
    old_logprobs = updates[0].logprobs + [trajectory.arrays["old_logprob"] for trajectory in later]
    return metrics | logprob_gap(trained, old_logprobs)


def trajectories_of(rollouts: Sequence[Rollout]) -> list[Trajectory]:
    return [rollout.trajectory for rollout in rollouts]


def mini_batches(
    recipe: Recipe,
    rollouts: list[Rollout],
    aggregation: Aggregation,
    is_masked: Callable[[Rollout], bool] = lambda rollout: False,
) -> list[list[Rollout]]:
    """Split completions into contiguous mini-batches, and give each token its `weight` in the loss."""
    count = min(recipe.train.updates_per_step, len(rollouts))
    edges = {len(rollouts)}
    for index in range(count):
        edge = len(rollouts) * index // count
        while rollouts[edge].trajectory.tied:  # a pair stays in one mini-batch
            edge -= 1
        edges.add(edge)
    batches = [rollouts[start:end] for start, end in pairwise(sorted(edges))]
    for batch in batches:
        lengths = [0 if is_masked(rollout) else rollout.trajectory.sampled_count for rollout in batch]
        weights = token_weights(aggregation, lengths, recipe.rollout.max_response_tokens)
        for rollout, weight in zip(batch, weights, strict=True):
            rollout.add_arrays(weight=weight)
    return batches


async def add_logprobs(
    context: TrainingContext,
    model: str,
    name: str,
    rollouts: Sequence[Rollout],
    sampling: Sampling = UNMODIFIED,
) -> None:
    """Attach a model's log-probabilities, or the critic's values, as the array `name`."""
    logprobs = await context.logprobs(model, trajectories_of(rollouts), sampling)
    for rollout, values in zip(rollouts, logprobs, strict=True):
        rollout.add_arrays(**{name: values})


def add_update_arrays(rollouts: Sequence[Rollout], update: Update) -> None:
    """Attach the arrays that the train workers computed, so that they are recorded with the samples."""
    for index, rollout in enumerate(rollouts):
        rollout.add_arrays(**{name: arrays[index] for name, arrays in update.arrays.items()})


def summarize_updates(updates: Sequence[Update]) -> dict[str, float]:
    """Average the losses and `grad_norm` over the updates, and the other sums over the trained tokens."""
    tokens = sum(len(logprobs) for update in updates for logprobs in update.logprobs)
    names = dict.fromkeys(name for update in updates for name in update.sums)
    losses = ["loss", BALANCING_LOSS] if BALANCING_LOSS in names else ["loss"]
    return {
        **{name: fmean(update.sums.get(name, 0.0) for update in updates) for name in losses},
        "grad_norm": fmean(update.grad_norm for update in updates),
        "skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
        "trained_tokens": tokens,
        **{
            name: sum(update.sums.get(name, 0.0) for update in updates) / tokens
            for name in names
            if name not in losses
        },
        **_expert_metrics(updates),
    }


def _expert_metrics(updates: Sequence[Update]) -> dict[str, float]:
    """Describe how the trained tokens were spread over the experts of each layer."""
    load = total_expert_load(updates)
    if load is None:
        return {}
    shares = load / load.sum(1, keepdims=True)
    experts = shares.shape[1]
    entropy = -(shares * np.log(shares, out=np.zeros_like(shares), where=shares > 0)).sum(1).mean()
    return {
        "moe/entropy": float(entropy / math.log(max(experts, 2))),
        "moe/max_load": float(shares.max() * experts),
        "moe/unused_fraction": float((load == 0).mean()),
    }
