"""Advantage estimators, and the per-token weights with which a loss is aggregated."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.config.algorithms.policy_gradient import STD_EPSILON, Aggregation, Estimator


def advantages(
    estimator: Estimator, groups: list[list[Tensor]], epsilon: float = STD_EPSILON
) -> list[Tensor]:
    """Map each completion's token rewards to its advantage, which is a scalar or has a value per token."""
    if estimator == "reinforce++":
        return whitened([rewards.flip(0).cumsum(0).flip(0) for group in groups for rewards in group])
    totals = [torch.stack([rewards.sum() for rewards in group]) for group in groups]
    is_centered = estimator == "reinforce++_baseline"
    batch = torch.cat([rewards - rewards.mean() if is_centered else rewards for rewards in totals])
    return [
        advantage for rewards in totals for advantage in _within_group(estimator, rewards, batch, epsilon)
    ]


def _within_group(estimator: Estimator, rewards: Tensor, batch: Tensor, epsilon: float) -> Tensor:
    if estimator == "reinforce":
        return rewards
    if _all_equal(rewards):  # exactly 0, which subtracting a rounded mean is not
        return torch.zeros_like(rewards)
    centered = rewards - rewards.mean()
    if estimator == "dr_grpo":
        return centered
    if estimator == "rloo":
        return centered * len(rewards) / (len(rewards) - 1)
    spread = rewards if estimator == "grpo" else batch
    return centered / (spread.std() + epsilon)


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Compute GAE over one completion's sampled tokens. The value after the last token is 0."""
    deltas = rewards + gamma * F.pad(values[1:], (0, 1)) - values
    sums = accumulate(reversed(deltas.tolist()), lambda later, delta: delta + gamma * lam * later)
    return deltas.new_tensor(list(sums)).flip(0)


def whitened(completions: list[Tensor]) -> list[Tensor]:
    """Normalize per-token values by the mean and standard deviation over all tokens."""
    everything = torch.cat(completions)
    if _all_equal(everything):
        return [torch.zeros_like(values) for values in completions]
    mean, std = everything.mean(), (everything.var() + 1e-8).sqrt()
    return [(values - mean) / std for values in completions]


def _all_equal(rewards: Tensor) -> bool:
    return bool((rewards == rewards[:1]).all())


def token_weights(aggregation: Aggregation, lengths: list[int], max_tokens: int) -> list[float]:
    """Return the weight of each completion's tokens in a mini-batch's loss.

    The weights are fixed before the mini-batch is split, so its loss is a sum over ranks and micro-batches.
    A masked completion has the length 0, and counts only where the denominator counts completions.
    """
    count = len(lengths)
    if aggregation == "sequence_mean":
        return [1 / (length * count) if length else 0.0 for length in lengths]
    denominators = {"token_mean": sum(lengths), "sequence_sum": count, "constant": count * max_tokens}
    return [1 / denominators[aggregation] if length else 0.0 for length in lengths]


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """Return DAPO's length penalty: 0 until `buffer` tokens before the limit, and -1 at the limit."""
    return min(0, limit - buffer - length) / buffer
