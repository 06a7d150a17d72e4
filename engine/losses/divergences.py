"""Distances between the model's and a teacher's distributions over the next token.

Each takes two [tokens, vocabulary] tensors of log-probabilities, the model's first, and gives one per token.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Comparison:
    """How a loss wants the model compared with a teacher."""

    divergence: Callable[[Tensor, Tensor], Tensor]
    teacher_temperature: float = 1.0


@dataclass(frozen=True)
class Jsd:
    """The Jensen-Shannon divergence, with `alpha` of the teacher in the mixture. At the ends, where it would
    vanish, it is the KL divergence that it tends to in proportion: forward at 0, and reverse at 1."""

    alpha: float
    top_k: int = 0
    """If given, both are cut to this many of the model's likeliest tokens, and one bucket for the rest."""

    def __call__(self, own: Tensor, teacher: Tensor) -> Tensor:
        if 0 < self.top_k < own.shape[1]:
            top = own.topk(self.top_k).indices
            own, teacher = _with_the_rest(own, top), _with_the_rest(teacher, top)
        if self.alpha in (0, 1):
            return _kl(own, teacher) if self.alpha else _kl(teacher, own)
        mixture = torch.logaddexp(own + math.log1p(-self.alpha), teacher + math.log(self.alpha))
        return (1 - self.alpha) * _kl(own, mixture) + self.alpha * _kl(teacher, mixture)


@dataclass(frozen=True)
class TopKl:
    """The forward KL divergence's terms for the teacher's likeliest tokens."""

    top_k: int
    floor: float

    def __call__(self, own: Tensor, teacher: Tensor) -> Tensor:
        theirs, top = teacher.topk(min(self.top_k, teacher.shape[1]))
        return _kl(theirs.clamp(min=self.floor), own.gather(1, top).clamp(min=self.floor))


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)


def _with_the_rest(logprobs: Tensor, top: Tensor) -> Tensor:
    """The rest is summed, since 1 minus the top's share can round to 0."""
    rest = logprobs.scatter(1, top, -math.inf).logsumexp(1, keepdim=True)
    return torch.cat([logprobs.gather(1, top), rest], 1)
