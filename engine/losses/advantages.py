"""From rewards to advantages, and from an aggregation to a weight for each token."""

import torch
from torch import Tensor

from rlctl.recipe import Aggregation, Estimator


def advantages(estimator: Estimator, rewards: list[Tensor], lengths: list[Tensor]) -> list[Tensor]:
    """One advantage per reply. Both lists have a tensor per group; `lengths` counts sampled tokens."""
    if estimator == "reinforce":
        return rewards
    if estimator == "reinforce++":
        # The only reward comes at the end, so every token's reward-to-go is its reply's reward.
        per_token = torch.cat(rewards).repeat_interleave(torch.cat(lengths))
        if is_flat(per_token):
            return [torch.zeros_like(group) for group in rewards]
        return [(group - per_token.mean()) / (per_token.var() + 1e-8).sqrt() for group in rewards]
    return [_within_group(estimator, group) for group in rewards]


def is_flat(rewards: Tensor) -> bool:
    return bool((rewards == rewards[:1]).all())


def _within_group(estimator: Estimator, rewards: Tensor) -> Tensor:
    if is_flat(rewards):  # exactly 0, which subtracting a rounded mean is not
        return torch.zeros_like(rewards)
    centred = rewards - rewards.mean()
    if estimator == "dr_grpo":
        return centred
    if estimator == "rloo":
        return centred * len(rewards) / (len(rewards) - 1)
    return centred / (rewards.std() + 1e-6)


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
