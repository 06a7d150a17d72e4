"""A teacher's outputs for a micro-batch, as hidden states. They become logits a chunk at a time."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.config.schema.sampling import Sampling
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
        """Return at least `real_tokens` columns. Cutting off the padding would cost the kernels a copy."""
        if self.weight is None:
            return states
        return self.scaling.apply(F.linear(states, self.weight, self.bias))


def teacher_logprobs(logits: Tensor, tokens: Tensor, temperature: float, real_tokens: int) -> Tensor:
    logprobs, _ = vocabulary.score(
        logits[:, :real_tokens], tokens.clamp(max=real_tokens - 1), Sampling(temperature)
    )
    return logprobs.masked_fill(tokens >= real_tokens, PADDING_LOGPROB)


@dataclass(frozen=True)
class TeacherOutputs:
    runs: list[tuple[LmHead, Tensor]]
    """The hidden states for the batch's sampled tokens, in order, in runs that each have one teacher."""
    comparison: Comparison
    real_tokens: int

    def chunks(self, rows: int) -> list[tuple[LmHead, Tensor]]:
        return [(head, chunk) for head, states in self.runs for chunk in states.split(rows)]

    def select(self, tokens: Tensor) -> "TeacherOutputs":
        """Keep the sampled tokens at some ascending indices."""
        runs, start = [], 0
        for head, states in self.runs:
            kept = tokens[(tokens >= start) & (tokens < start + len(states))]
            if len(kept):
                runs.append((head, states[kept - start]))
            start += len(states)
        return replace(self, runs=runs)

    @property
    def is_fused(self) -> bool:
        """Whether Triton's kernels compute the divergence. Torch's make float32 copies of the logits."""
        on_gpu = all(states.is_cuda for _, states in self.runs)
        return on_gpu and self.comparison.whole_vocabulary_alpha is not None

    def score(
        self, logits: Tensor, tokens: Tensor, sampling: Sampling, teacher_logits: Tensor, *, overwrite: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the results of `vocabulary.score`, the divergence, and the teacher's log-probabilities.

        The last two are over the tokenizer's tokens, without the padding of either lm_head. They ignore
        truncation, which would make a forward KL infinite.
        """
        temperature = sampling.temperature
        real_tokens, teacher_temperature = self.real_tokens, self.comparison.teacher_temperature
        if self.is_fused:
            from rlctl.engine.kernels.triton_divergence import ScoresAndDivergence

            logprobs, entropy, divergence, scored = ScoresAndDivergence.apply(  # type: ignore[no-untyped-call]
                logits.contiguous(), teacher_logits.contiguous(), tokens, temperature, teacher_temperature,
                real_tokens, self.comparison.whole_vocabulary_alpha, overwrite,
            )  # fmt: skip
            if sampling.truncates:
                logprobs, entropy = vocabulary.score(logits, tokens, sampling)
            return logprobs, entropy, divergence, scored.masked_fill(tokens >= real_tokens, PADDING_LOGPROB)
        logprobs, entropy = vocabulary.score(logits, tokens, sampling)
        divergence = self.comparison.divergence(
            _log_softmax(logits[:, :real_tokens], temperature),
            _log_softmax(teacher_logits[:, :real_tokens], teacher_temperature),
        )
        scored = teacher_logprobs(teacher_logits, tokens, teacher_temperature, real_tokens)
        return logprobs, entropy, divergence, scored


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """The result has a finite floor, as in Triton's kernels, so that a probability of 0 adds 0 to a sum."""
    return torch.log_softmax(logits.float() / temperature, 1).clamp(min=-1e30)
