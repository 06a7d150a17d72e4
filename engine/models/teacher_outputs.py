"""A teacher's outputs for a micro-batch, as hidden states. They become logits a chunk at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.engine.kernels import vocabulary
from rlctl.engine.losses.divergences import Comparison

PADDING_LOGPROB = (
    -30.0
)  # a teacher's log-probability for an id beyond the tokenizer, in the padding of lm_head


class LogitScaling(NamedTuple):
    """What some architectures do after lm_head. Unlike a model's own config class, it unpickles anywhere."""

    logit_scale: float | None
    logits_scaling: float | None
    final_logit_softcapping: float | None

    @classmethod
    def from_config(cls, config: Any) -> "LogitScaling":
        return cls(*(getattr(config, key, None) for key in cls._fields))

    def apply(self, logits: Tensor) -> Tensor:
        if self.logit_scale:
            logits = logits * self.logit_scale
        if self.logits_scaling:
            logits = logits / self.logits_scaling
        if cap := self.final_logit_softcapping:
            logits = torch.tanh(logits / cap) * cap
        return logits


@dataclass(frozen=True)
class LmHead:
    """An lm_head apart from its model. If it has no weight, the hidden states are logits already."""

    weight: Tensor | None
    bias: Tensor | None
    scaling: LogitScaling

    def to(self, device: torch.device) -> "LmHead":
        weight, bias = (None if tensor is None else tensor.to(device) for tensor in (self.weight, self.bias))
        return LmHead(weight, bias, self.scaling)

    def logits(self, states: Tensor, real_tokens: int) -> Tensor:
        if self.weight is None:
            return states[:, :real_tokens]
        return self.scaling.apply(F.linear(states, self.weight, self.bias))[:, :real_tokens]


def teacher_logprobs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    real_tokens = logits.shape[1]
    logprobs, _ = vocabulary.score(logits, tokens.clamp(max=real_tokens - 1), temperature)
    return logprobs.masked_fill(tokens >= real_tokens, PADDING_LOGPROB)


@dataclass(frozen=True)
class TeacherOutputs:
    runs: list[tuple[LmHead, Tensor]]
    """The hidden states for the batch's sampled tokens, in order, in runs that each have one teacher."""
    comparison: Comparison
    real_tokens: int

    def chunks(self, rows: int) -> list[tuple[LmHead, Tensor]]:
        return [(head, chunk) for head, states in self.runs for chunk in states.split(rows)]

    def compare(
        self, logits: Tensor, temperature: float, tokens: Tensor, head: LmHead, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a chunk's divergence over the tokenizer's tokens, and the teacher's log-probabilities."""
        teacher_logits = head.logits(states, self.real_tokens)
        teacher_temperature = self.comparison.teacher_temperature
        divergence = self.comparison.divergence(
            torch.log_softmax(logits[:, : self.real_tokens].float() / temperature, 1),
            torch.log_softmax(teacher_logits.float() / teacher_temperature, 1),
        )
        return divergence, teacher_logprobs(teacher_logits, tokens, teacher_temperature)
