"""Losses with given targets: the data's tokens, its preferences, and a critic's returns."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.config.schema.sampling import UNMODIFIED
from rlctl.engine.losses.policy import per_sequence


class _WithoutTeacher:
    sampling = UNMODIFIED
    comparison = None


@dataclass(frozen=True)
class SftLoss(_WithoutTeacher):
    """The cross-entropy, with each token weighted by the array `weight`."""

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": -(arrays["weight"] * logprobs).sum()}


@dataclass(frozen=True)
class DpoLoss(_WithoutTeacher):
    """Reads `reference_logprob`. Each chosen sequence is followed by its rejected one. All sums are shares of
    a mean over the mini-batch's `pairs`."""

    beta: float
    pairs: int

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sequence = arrays["sequence"]
        is_first_token = sequence.diff(prepend=sequence[:1] - 1) > 0
        rewards = self.beta * per_sequence(logprobs - arrays["reference_logprob"], sequence)[is_first_token]
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        margin = chosen - rejected
        terms = {"loss": -F.logsigmoid(margin), "dpo/accuracy": margin > 0, "dpo/margin": margin}
        terms |= {"dpo/chosen": chosen, "dpo/rejected": rejected}
        return {name: values.sum() / self.pairs for name, values in terms.items()}


@dataclass(frozen=True)
class ValueLoss(_WithoutTeacher):
    """PPO's clipped value loss. It reads the arrays `value` (from before the step), `return` and `weight`."""

    clip: float

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = logprobs  # a critic outputs values in their place
        old, target = arrays["value"], arrays["return"]
        unclipped = (values - target).square()
        clipped = (values.clamp(old - self.clip, old + self.clip) - target).square()
        losses = torch.where(clipped > unclipped, clipped, unclipped) / 2
        return {"loss": (arrays["weight"] * losses).sum(), "clip_fraction": (clipped > unclipped).sum()}
