"""From logits to log-probabilities and sampled tokens. The sampler and the trainer share the arithmetic."""

from typing import NamedTuple

import torch
from torch import Tensor


class SampledTokens(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor


def score(
    logits: Tensor, tokens: Tensor, temperature: float, *, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each row's token, and the row's entropy. Both are differentiable.

    With `overwrite`, the backward pass may put the gradient in the logits' own memory.
    """
    temperatures = torch.full_like(tokens, temperature, dtype=torch.float32)
    if logits.is_cuda:
        from rlctl.engine.kernels.triton_vocabulary import Scores

        return Scores.apply(logits.contiguous(), tokens, temperatures, overwrite)  # type: ignore[no-untyped-call, no-any-return]
    logprobs = _log_softmax(logits, temperatures)
    return logprobs.gather(1, tokens[:, None])[:, 0], _entropy(logprobs, logprobs.exp())


def sample(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> SampledTokens:
    """Sample each row's token by inverting its CDF at the given uniform. Temperature 0 is greedy."""
    if logits.is_cuda:
        from rlctl.engine.kernels import triton_vocabulary

        return SampledTokens(*triton_vocabulary.sample(logits.contiguous(), temperatures, uniforms))
    logprobs = _log_softmax(logits, temperatures)
    probabilities = logprobs.exp()
    drawn = torch.searchsorted(probabilities.cumsum(1), uniforms[:, None], right=True)[:, 0]
    # Rounding can leave the total just under the uniform.
    is_drawn = (temperatures > 0) & (drawn < logits.shape[1])
    tokens = drawn if logits.is_cpu and is_drawn.all() else torch.where(is_drawn, drawn, logits.argmax(1))
    return SampledTokens(tokens, logprobs.gather(1, tokens[:, None])[:, 0], _entropy(logprobs, probabilities))


def _log_softmax(logits: Tensor, temperatures: Tensor) -> Tensor:
    scales = torch.where(temperatures > 0, temperatures.reciprocal(), 1.0)
    return torch.log_softmax(logits.float() * scales[:, None], dim=1)


def _entropy(logprobs: Tensor, probabilities: Tensor) -> Tensor:
    # This uses `cumsum`, because `sum` splits a lone row between threads and so rounds it differently.
    return -(probabilities * logprobs.clamp(min=-1e30)).cumsum(1)[:, -1]
