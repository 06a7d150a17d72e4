"""A teacher's view of a micro-batch, as hidden states. Its logits are made from them a chunk at a time."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.engine.kernels import vocabulary
from rlctl.engine.losses.divergences import Comparison

UNREAL = -30.0  # a teacher's log-probability for a logit that stands for no token


def rescaling(config: Any) -> SimpleNamespace:
    """What `rescaled` reads. Unlike a model's own class of configuration, any process can unpickle it."""
    keys = ("logit_scale", "logits_scaling", "final_logit_softcapping")
    return SimpleNamespace(**{key: getattr(config, key, None) for key in keys})


def rescaled(logits: Tensor, config: Any) -> Tensor:
    """What some architectures do after their output layer."""
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


@dataclass(frozen=True)
class LmHead:
    """An output layer on its own. With no weight, the states are logits already."""

    weight: Tensor | None
    bias: Tensor | None
    config: Any

    def to(self, device: torch.device) -> "LmHead":
        weight, bias = (None if part is None else part.to(device) for part in (self.weight, self.bias))
        return LmHead(weight, bias, self.config)

    def logits(self, states: Tensor, real_tokens: int) -> Tensor:
        logits = (
            states if self.weight is None else rescaled(F.linear(states, self.weight, self.bias), self.config)
        )
        return logits[:, :real_tokens]


def teacher_logprobs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    real = logits.shape[1]
    logprobs, _ = vocabulary.score(logits, tokens.clamp(max=real - 1), temperature)
    return logprobs.masked_fill(tokens >= real, UNREAL)


@dataclass(frozen=True)
class TeacherOutputs:
    runs: list[tuple[LmHead, Tensor]]
    """The states for the batch's sampled tokens, in order, in runs that have one teacher."""
    comparison: Comparison
    real_tokens: int

    def chunks(self, rows: int) -> list[tuple[LmHead, Tensor]]:
        return [(head, chunk) for head, states in self.runs for chunk in states.split(rows)]

    def compare(
        self, logits: Tensor, temperature: float, tokens: Tensor, head: LmHead, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For a chunk: the divergence over the tokenizer's tokens, and the teacher's log-probabilities."""
        theirs, warmth = head.logits(states, self.real_tokens), self.comparison.teacher_temperature
        own = torch.log_softmax(logits[:, : self.real_tokens].float() / temperature, 1)
        divergence = self.comparison.divergence(own, torch.log_softmax(theirs.float() / warmth, 1))
        return divergence, teacher_logprobs(theirs, tokens, warmth)
