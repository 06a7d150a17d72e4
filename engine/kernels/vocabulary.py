"""From logits to log-probabilities and sampled tokens. The sampler and the trainer share the arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.devices import upload
from rlctl.engine.kernels.truncation import lowest_kept_logits


class SampledTokens(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor


class RowSampling(NamedTuple):
    """The sampling settings of a batch."""

    settings: Tensor
    """The fields of `Sampling` for each row, in float32."""
    truncates: bool
    """Whether any row truncates. If none does, no cutoff is searched."""

    @classmethod
    def of(cls, rows: Sequence[Sampling], device: torch.device) -> "RowSampling":
        return cls(upload(np.array(rows, np.float32), device), any(row.truncates for row in rows))


def score(
    logits: Tensor, tokens: Tensor, sampling: Sampling, *, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each row's token, and the row's entropy. Both are differentiable.

    A token that truncation would leave out lowers its row's cutoff to its own logit, so that its probability
    is never 0. Such a token was sampled by other weights or other kernels.

    With `overwrite`, the backward pass may put the gradient in the logits' own memory.
    """
    temperatures = torch.full_like(tokens, sampling.temperature, dtype=torch.float32)
    cutoffs = None
    if sampling.truncates:
        settings = torch.stack([torch.full_like(temperatures, value) for value in sampling], 1)
        own_logits = logits.detach().gather(1, tokens[:, None])[:, 0]
        cutoffs = torch.minimum(lowest_kept_logits(logits, settings), own_logits)
    if logits.is_cuda:
        from rlctl.engine.kernels.triton_vocabulary import Scores

        return Scores.apply(logits.contiguous(), tokens, temperatures, overwrite, cutoffs)  # type: ignore[no-untyped-call, no-any-return]
    logprobs = _log_softmax(logits, temperatures, cutoffs)
    return logprobs.gather(1, tokens[:, None])[:, 0], _entropy(logprobs, logprobs.exp())


def sample(logits: Tensor, sampling: RowSampling, uniforms: Tensor) -> SampledTokens:
    """Sample each row's token by inverting its CDF at the given uniform. Temperature 0 is greedy."""
    temperatures = sampling.settings[:, 0].contiguous()
    cutoffs = lowest_kept_logits(logits, sampling.settings) if sampling.truncates else None
    if logits.is_cuda:
        from rlctl.engine.kernels import triton_vocabulary

        return SampledTokens(*triton_vocabulary.sample(logits.contiguous(), temperatures, uniforms, cutoffs))
    logprobs = _log_softmax(logits, temperatures, cutoffs)
    probabilities = logprobs.exp()
    drawn = torch.searchsorted(probabilities.cumsum(1), uniforms[:, None], right=True)[:, 0]
    # Rounding can leave the total just under the uniform.
    is_drawn = (temperatures > 0) & (drawn < logits.shape[1])
    tokens = drawn if logits.is_cpu and is_drawn.all() else torch.where(is_drawn, drawn, logits.argmax(1))
    return SampledTokens(tokens, logprobs.gather(1, tokens[:, None])[:, 0], _entropy(logprobs, probabilities))


def _log_softmax(logits: Tensor, temperatures: Tensor, cutoffs: Tensor | None) -> Tensor:
    scales = torch.where(temperatures > 0, temperatures.reciprocal(), 1.0)
    scaled = logits.float() * scales[:, None]
    if cutoffs is not None:
        scaled = scaled.masked_fill(logits < cutoffs[:, None], -torch.inf)
    return torch.log_softmax(scaled, dim=1)


def _entropy(logprobs: Tensor, probabilities: Tensor) -> Tensor:
    # This uses `cumsum`, because `sum` splits a lone row between threads and so rounds it differently.
    return -(probabilities * logprobs.clamp(min=-1e30)).cumsum(1)[:, -1]
