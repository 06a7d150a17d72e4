"""Divergences between the student's and a teacher's next-token distributions.

Each takes two [tokens, vocabulary] tensors of log-probabilities, and returns a value for each token.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Comparison:
    """The divergence that a loss needs between the student and a teacher."""

    divergence: Callable[[Tensor, Tensor], Tensor]
    teacher_temperature: float = 1.0

    @property
    def whole_vocabulary_alpha(self) -> float | None:
        """The `alpha` of a `Jsd` over the whole vocabulary, or None for any other divergence."""
        divergence = self.divergence
        return divergence.alpha if isinstance(divergence, Jsd) and not divergence.top_k else None


@dataclass(frozen=True)
class Jsd:
    """The Jensen-Shannon divergence, with `alpha` of the teacher in the mixture. At the ends, where it would
    vanish, it is the KL divergence that it tends to in proportion: forward at 0, and reverse at 1."""

    alpha: float
    top_k: int = 0
    """If set, both distributions are cut to the student's top k tokens, plus one bucket for the tail."""

    def __call__(self, student: Tensor, teacher: Tensor) -> Tensor:
        if 0 < self.top_k < student.shape[1]:
            top = student.topk(self.top_k).indices
            student, teacher = _top_and_tail(student, top), _top_and_tail(teacher, top)
        if self.alpha in (0, 1):
            return _kl(student, teacher) if self.alpha else _kl(teacher, student)
        mixture = torch.logaddexp(student + math.log1p(-self.alpha), teacher + math.log(self.alpha))
        return (1 - self.alpha) * _kl(student, mixture) + self.alpha * _kl(teacher, mixture)


@dataclass(frozen=True)
class TopKl:
    """The forward KL divergence's terms for the teacher's likeliest tokens."""

    top_k: int
    floor: float

    def __call__(self, student: Tensor, teacher: Tensor) -> Tensor:
        teacher_top, top = teacher.topk(min(self.top_k, teacher.shape[1]))
        return _kl(teacher_top.clamp(min=self.floor), student.gather(1, top).clamp(min=self.floor))


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)


def _top_and_tail(logprobs: Tensor, top: Tensor) -> Tensor:
    """Keep the top tokens and a tail bucket. The tail is summed, since 1 minus the top can round to 0."""
    tail = logprobs.scatter(1, top, -math.inf).logsumexp(1, keepdim=True)
    return torch.cat([logprobs.gather(1, top), tail], 1)
