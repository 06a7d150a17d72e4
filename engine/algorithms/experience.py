"""What the sampling half of a policy-gradient step passes to its training half."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from rlctl.engine.algorithms.context import Groups, Rollout
from rlctl.engine.algorithms.rollouts import without_errors


class Experience(NamedTuple):
    groups: Groups
    """Everything that was generated. All of it is recorded."""
    rollouts: list[Rollout]
    """The completions to train on."""
    metrics: dict[str, float]


def by_group(groups: Groups, rewards: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group the token rewards of the completions whose reward did not fail. Empty groups are left out."""
    remaining = iter(rewards)
    sizes = [len(without_errors(group)) for group in groups]
    return [[next(remaining) for _ in range(size)] for size in sizes if size]


def set_advantages(rollouts: Sequence[Rollout], advantages: Sequence[Tensor]) -> None:
    """Give each completion its advantage, which is a scalar or has a value for each token."""
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        rollout.advantage = advantage.mean().item()
        rollout.add_arrays(advantage=advantage.numpy())
