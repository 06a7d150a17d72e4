"""Softmax over the vocabulary in Triton, in one pass over the logits and with no float32 copy of them.

One program reduces each block of a row. A second kernel, which the sampler and the trainer share, combines
the blocks. To sample a token, that kernel reads one block again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

_BLOCK = 4096


@triton.jit
def inverse_temperature(temperatures: tl.tensor, index: tl.tensor) -> Any:
    temperature = tl.load(temperatures + index)
    return 1 / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def load_scaled(
    row: tl.tensor, column: tl.tensor, scale: tl.tensor, VOCAB: tl.constexpr, REAL: tl.constexpr,
    cutoffs: tl.tensor | None = None, index: tl.tensor | None = None,
) -> Any:  # fmt: skip
    """Load logits, divided by the temperature. They are clamped to a finite floor, so that 0 * floor is 0.

    The columns from `REAL` on get the floor. Masking them in the load would prevent vector loads. The
    logits below the row's cutoff get the floor too.
    """
    logits = tl.load(row + column, mask=column < VOCAB, other=float("-inf")).to(tl.float32)
    if cutoffs is not None:
        logits = tl.where(logits < tl.load(cutoffs + index), float("-inf"), logits)
    logits *= scale
    if REAL < VOCAB:
        logits = tl.where(column < REAL, logits, -1e30)
    return tl.where(logits < -1e30, -1e30, logits)


@DependentLaunch
@triton.jit
def _block_stats_kernel(
    logits: tl.tensor, temperatures: tl.tensor, cutoffs: tl.tensor, stats: tl.tensor,
    VOCAB: tl.constexpr, REAL: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    index, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    column, scale = block * BLOCK + tl.arange(0, BLOCK), inverse_temperature(temperatures, index)
    scaled = load_scaled(logits + index * VOCAB, column, scale, VOCAB, REAL, cutoffs, index)
    maximum = tl.max(scaled)
    weights = tl.exp(scaled - maximum)
    pointer = stats + (index * BLOCKS + block) * 3
    tl.store(pointer, maximum)
    tl.store(pointer + 1, tl.sum(weights))
    tl.store(pointer + 2, tl.sum(weights * (scaled - maximum)))


@triton.jit
def _invert_cdf(probabilities: tl.tensor, ranks: tl.tensor, uniform: tl.tensor, COUNT: tl.constexpr) -> Any:
    """Return the first entry whose cumulative probability exceeds `uniform`, or else the first top rank."""
    entry = tl.arange(0, COUNT)
    passed = tl.min(tl.where((tl.cumsum(probabilities, 0) > uniform) & (probabilities > 0), entry, COUNT))
    return tl.where(passed < COUNT, passed, tl.min(tl.where(ranks == tl.max(ranks), entry, COUNT - 1)))


@DependentLaunch
@triton.jit(do_not_specialize=["sampling"])
def _softmax_kernel(
    logits: tl.tensor, temperatures: tl.tensor, cutoffs: tl.tensor, stats: tl.tensor, uniforms: tl.tensor,
    tokens: tl.tensor, logprobs: tl.tensor, entropies: tl.tensor, lse: tl.tensor, sampling: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    index, block = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row, scale = logits + index * VOCAB, inverse_temperature(temperatures, index)
    pointer, valid = stats + (index * BLOCKS + block) * 3, block < BLOCKS
    maxima = tl.load(pointer, valid, -1e30)
    maximum = tl.max(maxima)
    rescale = tl.exp(maxima - maximum)
    masses = tl.load(pointer + 1, valid, 0.0) * rescale
    mass = tl.sum(masses)
    moment = tl.sum(tl.load(pointer + 2, valid, 0.0) * rescale + masses * (maxima - maximum))
    if sampling != 0:
        remaining = tl.where(
            tl.load(temperatures + index) > 0, tl.load(uniforms + index) * mass, float("inf")
        )
        chosen_block = _invert_cdf(masses, maxima, remaining, PADDED)
        remaining -= tl.sum(tl.where(block < chosen_block, masses, 0.0))
        column = chosen_block * BLOCK + tl.arange(0, BLOCK)
        scaled = load_scaled(row, column, scale, VOCAB, VOCAB, cutoffs, index)
        in_block = _invert_cdf(tl.exp(scaled - maximum), scaled, remaining, BLOCK)
        # NaN logits must not give a token outside the vocabulary.
        token = tl.minimum(chosen_block * BLOCK + in_block, VOCAB - 1).to(tl.int64)
        tl.store(tokens + index, token)
    else:
        token = tl.load(tokens + index)
    tl.store(logprobs + index, (tl.load(row + token).to(tl.float32) * scale - maximum) - tl.log(mass))
    tl.store(entropies + index, tl.log(mass) - moment / mass)
    tl.store(lse + index, maximum + tl.log(mass))


@triton.jit
def score_gradient(
    scaled: tl.tensor, column: tl.tensor, index: tl.tensor, tokens: tl.tensor, lse: tl.tensor,
    entropies: tl.tensor, grad_logprob: tl.tensor, grad_entropy: tl.tensor,
) -> Any:  # fmt: skip
    """Return the gradient that a block of scaled logits gets through the log-probability and the entropy."""
    logprobs = scaled - tl.load(lse + index)
    probabilities = tl.exp(logprobs)
    chosen = (column == tl.load(tokens + index)).to(tl.float32)
    gradient = tl.load(grad_logprob + index) * (chosen - probabilities)
    return gradient - tl.load(grad_entropy + index) * probabilities * (logprobs + tl.load(entropies + index))


@triton.jit
def _backward_kernel(
    logits: tl.tensor, tokens: tl.tensor, temperatures: tl.tensor, cutoffs: tl.tensor, lse: tl.tensor,
    entropies: tl.tensor, grad_logprob: tl.tensor, grad_entropy: tl.tensor, out: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    index, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    column, scale = block * BLOCK + tl.arange(0, BLOCK), inverse_temperature(temperatures, index)
    scaled = load_scaled(logits + index * VOCAB, column, scale, VOCAB, VOCAB, cutoffs, index)
    gradient = score_gradient(scaled, column, index, tokens, lse, entropies, grad_logprob, grad_entropy)
    tl.store(out + index * VOCAB + column, (gradient * scale).to(out.dtype.element_ty), mask=column < VOCAB)


def softmax(
    logits: Tensor,
    temperatures: Tensor,
    tokens: Tensor,
    real_tokens: int,
    uniforms: Tensor | None = None,
    cutoffs: Tensor | None = None,
) -> list[Tensor]:
    """Return log-probabilities, entropies and log-sum-exps, over the first `real_tokens` columns.

    Given `uniforms`, first sample into `tokens`, for which every column must be real.
    """
    rows, width = logits.shape
    blocks = triton.cdiv(width, _BLOCK)
    stats = temperatures.new_empty(rows, blocks, 3)
    results = [torch.empty_like(temperatures) for _ in range(3)]
    _block_stats_kernel[(rows * blocks,)](
        logits, temperatures, cutoffs, stats, width, real_tokens, _BLOCK, blocks,
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    _softmax_kernel[(rows,)](
        logits, temperatures, cutoffs, stats, temperatures if uniforms is None else uniforms, tokens,
        *results, int(uniforms is not None), width, _BLOCK, blocks, triton.next_power_of_2(blocks + 1),
        enable_fp_fusion=False,
    )  # fmt: skip
    return results


def sample(
    logits: Tensor, temperatures: Tensor, uniforms: Tensor, cutoffs: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = torch.empty_like(temperatures, dtype=torch.int64)
    logprobs, entropies, _ = softmax(logits, temperatures, tokens, logits.shape[1], uniforms, cutoffs)
    return tokens, logprobs, entropies


class Scores(torch.autograd.Function):
    """Computes the log-probabilities of given tokens, and the entropies."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        tokens: Tensor,
        temperatures: Tensor,
        overwrite: bool,
        cutoffs: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropies, lse = softmax(logits, temperatures, tokens, logits.shape[1], cutoffs=cutoffs)
        ctx.save_for_backward(logits, tokens, temperatures, cutoffs, lse, entropies)
        ctx.overwrite = overwrite
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, grad_logprob: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, *saved = ctx.saved_tensors
        out = logits.detach() if ctx.overwrite else torch.empty_like(logits)
        torch.autograd.graph.increment_version(out)  # so that autograd refuses any later use of the logits
        rows, width = logits.shape
        blocks = triton.cdiv(width, _BLOCK)
        _backward_kernel[(rows * blocks,)](
            logits, *saved, grad_logprob.contiguous(), grad_entropy.contiguous(), out, width, _BLOCK, blocks,
            num_warps=8,
        )  # fmt: skip
        return out, None, None, None, None
