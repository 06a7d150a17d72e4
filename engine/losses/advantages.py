"""From rewards to advantages, and from an aggregation to a weight for each token."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.config.algorithms.policy_gradient import Aggregation, Estimator


def advantages(estimator: Estimator, groups: list[list[Tensor]]) -> list[Tensor]:
    """From each reply's rewards, one for each token, to its advantage: one number, or one for each token."""
    if estimator == "reinforce++":
        return whitened([reply.flip(0).cumsum(0).flip(0) for group in groups for reply in group])
    totals = (torch.stack([reply.sum() for reply in group]) for group in groups)
    return [advantage for rewards in totals for advantage in _within_group(estimator, rewards)]


def _within_group(estimator: Estimator, rewards: Tensor) -> Tensor:
    if estimator == "reinforce":
        return rewards
    if is_flat(rewards):  # exactly 0, which subtracting a rounded mean is not
        return torch.zeros_like(rewards)
    centred = rewards - rewards.mean()
    if estimator == "dr_grpo":
        return centred
    if estimator == "rloo":
        return centred * len(rewards) / (len(rewards) - 1)
    return centred / (rewards.std() + 1e-6)


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """For one reply's sampled tokens. After the last, the value is 0."""
    deltas = rewards + gamma * F.pad(values[1:], (0, 1)) - values
    sums = accumulate(reversed(deltas.tolist()), lambda later, delta: delta + gamma * lam * later)
    return deltas.new_tensor(list(sums)).flip(0)


def whitened(replies: list[Tensor]) -> list[Tensor]:
    """Values for each token, shifted and scaled by those of all tokens."""
    if is_flat(whole := torch.cat(replies)):
        return [torch.zeros_like(reply) for reply in replies]
    mean, deviation = whole.mean(), (whole.var() + 1e-8).sqrt()
    return [(reply - mean) / deviation for reply in replies]


def is_flat(rewards: Tensor) -> bool:
    return bool((rewards == rewards[:1]).all())


def token_weights(aggregation: Aggregation, lengths: list[int], max_tokens: int) -> list[float]:
    """The weight of each reply's tokens in a mini-batch's loss.

    They are fixed before the mini-batch is split, so its loss is a plain sum over ranks and micro-batches.
    """
    replies = len(lengths)
    if aggregation == "sequence_mean":
        return [1 / (length * replies) for length in lengths]
    denominators = {"token_mean": sum(lengths), "sequence_sum": replies, "constant": replies * max_tokens}
    return [1 / denominators[aggregation] for _ in lengths]


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's: 0 until `buffer` tokens before the limit, and -1 at the limit."""
    return min(0, limit - buffer - length) / buffer
