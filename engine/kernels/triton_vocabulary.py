"""Softmax over the vocabulary on CUDA, in one reading of the logits and with no float32 copy of them.

Each block of a row is summed up by a program of its own. A second kernel, the same one for the sampler and
the trainer, joins the blocks, and reads one of them again if it has a token to choose.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _scale(temperatures: tl.tensor, index: tl.tensor) -> Any:
    temperature = tl.load(temperatures + index)
    return 1 / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def _scaled(row: tl.tensor, column: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr) -> Any:
    """Logits over the temperature. The floor is finite, so that 0 times it is 0."""
    logits = tl.load(row + column, mask=column < WIDTH, other=float("-inf")).to(tl.float32) * scale
    return tl.where(logits < -1e30, -1e30, logits)


@triton.jit
def _sum_up(
    logits: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    index, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    column = block * BLOCK + tl.arange(0, BLOCK)
    scaled = _scaled(logits + index * WIDTH, column, _scale(temperatures, index), WIDTH)
    top = tl.max(scaled)
    weights = tl.exp(scaled - top)
    place = sums + (index * BLOCKS + block) * 3
    tl.store(place, top)
    tl.store(place + 1, tl.sum(weights))
    tl.store(place + 2, tl.sum(weights * (scaled - top)))


@triton.jit
def _invert(probabilities: tl.tensor, ranks: tl.tensor, uniform: tl.tensor, COUNT: tl.constexpr) -> Any:
    """The first entry whose cumulative probability passes the uniform, or else the first of the top rank."""
    entry = tl.arange(0, COUNT)
    passed = tl.min(tl.where((tl.cumsum(probabilities, 0) > uniform) & (probabilities > 0), entry, COUNT))
    return tl.where(passed < COUNT, passed, tl.min(tl.where(ranks == tl.max(ranks), entry, COUNT - 1)))


@triton.jit(do_not_specialize=["choosing"])
def _finish(
    logits: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
    normalisers: tl.tensor,
    choosing: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    index, block = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row, scale = logits + index * WIDTH, _scale(temperatures, index)
    place, real = sums + (index * BLOCKS + block) * 3, block < BLOCKS
    tops = tl.load(place, real, -1e30)
    top = tl.max(tops)
    shrink = tl.exp(tops - top)
    masses = tl.load(place + 1, real, 0.0) * shrink
    mass = tl.sum(masses)
    moment = tl.sum(tl.load(place + 2, real, 0.0) * shrink + masses * (tops - top))
    if choosing != 0:
        left = tl.where(tl.load(temperatures + index) > 0, tl.load(uniforms + index) * mass, float("inf"))
        found = _invert(masses, tops, left, PADDED)
        left -= tl.sum(tl.where(block < found, masses, 0.0))
        scaled = _scaled(row, found * BLOCK + tl.arange(0, BLOCK), scale, WIDTH)
        within = _invert(tl.exp(scaled - top), scaled, left, BLOCK)
        token = tl.minimum(found * BLOCK + within, WIDTH - 1).to(tl.int64)  # NaN must not lead outside
        tl.store(tokens + index, token)
    else:
        token = tl.load(tokens + index)
    tl.store(logprobs + index, (tl.load(row + token).to(tl.float32) * scale - top) - tl.log(mass))
    tl.store(entropies + index, tl.log(mass) - moment / mass)
    tl.store(normalisers + index, top + tl.log(mass))


@triton.jit
def _differentiate(
    logits: tl.tensor,
    tokens: tl.tensor,
    temperatures: tl.tensor,
    normalisers: tl.tensor,
    entropies: tl.tensor,
    by_logprob: tl.tensor,
    by_entropy: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    index, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    column, scale = block * BLOCK + tl.arange(0, BLOCK), _scale(temperatures, index)
    logprobs = _scaled(logits + index * WIDTH, column, scale, WIDTH) - tl.load(normalisers + index)
    probabilities = tl.exp(logprobs)
    chosen = (column == tl.load(tokens + index)).to(tl.float32)
    gradient = tl.load(by_logprob + index) * (chosen - probabilities)
    gradient -= tl.load(by_entropy + index) * probabilities * (logprobs + tl.load(entropies + index))
    tl.store(out + index * WIDTH + column, (gradient * scale).to(out.dtype.element_ty), mask=column < WIDTH)


def _softmax(logits: Tensor, temperatures: Tensor, tokens: Tensor, uniforms: Tensor | None) -> list[Tensor]:
    """Log-probabilities, entropies and log-sum-exps. Given uniforms, it first chooses the tokens."""
    rows, width = logits.shape
    blocks = triton.cdiv(width, _BLOCK)
    sums, results = (
        temperatures.new_empty(rows, blocks, 3),
        [torch.empty_like(temperatures) for _ in range(3)],
    )
    _sum_up[(rows * blocks,)](logits, temperatures, sums, width, _BLOCK, blocks, enable_fp_fusion=False)
    _finish[(rows,)](
        logits, temperatures, sums, temperatures if uniforms is None else uniforms, tokens, *results,
        int(uniforms is not None), width, _BLOCK, blocks, triton.next_power_of_2(blocks + 1),
        enable_fp_fusion=False,
    )  # fmt: skip
    return results


def choose(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `vocabulary.choose`."""
    tokens = torch.empty_like(temperatures, dtype=torch.int64)
    logprobs, entropies, _ = _softmax(logits, temperatures, tokens, uniforms)
    return tokens, logprobs, entropies


class Scores(torch.autograd.Function):
    """Log-probabilities of given tokens, and entropies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, entropies, normalisers = _softmax(logits, temperatures, tokens, None)
        ctx.save_for_backward(logits, tokens, temperatures, normalisers, entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, by_logprob: Tensor, by_entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, *others = ctx.saved_tensors
        out, (rows, width) = torch.empty_like(logits), logits.shape
        blocks = triton.cdiv(width, _BLOCK)
        _differentiate[(rows * blocks,)](
            logits, *others, by_logprob.contiguous(), by_entropy.contiguous(), out, width, _BLOCK, blocks,
            num_warps=8,
        )  # fmt: skip
        return out, None, None
