"""Softmax over the vocabulary on CUDA, one program per row, with no float32 copy of the logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LAUNCH = {"BLOCK": 4096, "num_warps": 8}


@triton.jit
def _scaled(row: tl.tensor, column: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr) -> Any:
    """Logits over the temperature. The floor is finite, so that 0 times it is 0."""
    logits = tl.load(row + column, mask=column < WIDTH, other=float("-inf")).to(tl.float32) * scale
    return tl.where(logits < -1e30, -1e30, logits)


@triton.jit
def _normalise(
    logits: tl.tensor,
    scales: tl.tensor,
    normalisers: tl.tensor,
    entropies: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, scale = logits + index.to(tl.int64) * WIDTH, tl.load(scales + index)
    tops = tl.full([BLOCK], -1e30, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        tops = tl.maximum(tops, _scaled(row, start + tl.arange(0, BLOCK), scale, WIDTH))
    top = tl.max(tops)
    masses, moments = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        shifted = _scaled(row, start + tl.arange(0, BLOCK), scale, WIDTH) - top
        weights = tl.exp(shifted)
        masses += weights
        moments += weights * shifted
    mass = tl.sum(masses)
    tl.store(normalisers + index, top + tl.log(mass))
    tl.store(entropies + index, tl.log(mass) - tl.sum(moments) / mass)


@triton.jit
def _differentiate(
    logits: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    normalisers: tl.tensor,
    entropies: tl.tensor,
    by_logprob: tl.tensor,
    by_entropy: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, scale = index.to(tl.int64) * WIDTH, tl.load(scales + index)
    logprobs = _scaled(logits + start, column, scale, WIDTH) - tl.load(normalisers + index)
    probabilities = tl.exp(logprobs)
    chosen = (column == tl.load(tokens + index)).to(tl.float32)
    gradient = tl.load(by_logprob + index) * (chosen - probabilities)
    gradient -= tl.load(by_entropy + index) * probabilities * (logprobs + tl.load(entropies + index))
    tl.store(out + start + column, (gradient * scale).to(out.dtype.element_ty), mask=column < WIDTH)


@triton.jit
def _invert(
    logits: tl.tensor,
    scales: tl.tensor,
    normalisers: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, scale = logits + index.to(tl.int64) * WIDTH, tl.load(scales + index)
    normaliser, left = tl.load(normalisers + index), tl.load(uniforms + index)
    found = tl.full([BLOCK], WIDTH, tl.int32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        probabilities = tl.exp(_scaled(row, column, scale, WIDTH) - normaliser)
        passed = (tl.cumsum(probabilities, 0) > left) & (probabilities > 0)
        found = tl.minimum(found, tl.where(passed, column, WIDTH))
        left -= tl.sum(probabilities)
    tl.store(tokens + index, tl.min(found))


def normalise(logits: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp and entropy."""
    normalisers, entropies = torch.empty_like(scales), torch.empty_like(scales)
    _normalise[(len(logits),)](logits, scales, normalisers, entropies, logits.shape[1], **_LAUNCH)
    return normalisers, entropies


def logprobs_of(tokens: Tensor, logits: Tensor, scales: Tensor, normalisers: Tensor) -> Tensor:
    return logits.gather(1, tokens[:, None])[:, 0].float() * scales - normalisers


def invert(logits: Tensor, scales: Tensor, normalisers: Tensor, uniforms: Tensor) -> Tensor:
    """The first token whose cumulative probability passes the row's uniform; the width if none does."""
    tokens = torch.empty_like(scales, dtype=torch.int64)
    _invert[(len(logits),)](logits, scales, normalisers, uniforms, tokens, logits.shape[1], **_LAUNCH)
    return tokens


class Scores(torch.autograd.Function):
    """Log-probabilities of given tokens, and entropies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        normalisers, entropies = normalise(logits, scales)
        ctx.save_for_backward(logits, tokens, scales, normalisers, entropies)
        return logprobs_of(tokens, logits, scales, normalisers), entropies

    @staticmethod
    def backward(ctx: Any, by_logprob: Tensor, by_entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, *others = ctx.saved_tensors
        out = torch.empty_like(logits)
        rows, width = logits.shape
        grid = (rows, triton.cdiv(width, _LAUNCH["BLOCK"]))
        _differentiate[grid](
            logits, *others, by_logprob.contiguous(), by_entropy.contiguous(), out, width, **_LAUNCH
        )
        return out, None, None
