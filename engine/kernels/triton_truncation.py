"""The cutoffs of top-k, top-p and min-p in Triton. One program searches a row's cutoff, with no sort.

The search fixes two bits of the cutoff in each pass over the row. Every sum is taken in the same order,
so a cutoff depends on its row alone.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_SIGN = tl.constexpr(2**31)


@triton.jit
def _float_of(key: tl.tensor, BITS: tl.constexpr) -> Any:
    """Map the integers of `BITS` bits to the floats of that width, in ascending order."""
    is_positive = key >= 2 ** (BITS - 1)
    magnitude = tl.where(is_positive, key - 2 ** (BITS - 1), 2 ** (BITS - 1) - 1 - key) << (32 - BITS)
    return tl.where(is_positive, magnitude, magnitude + _SIGN).to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _load(row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    column = start + tl.arange(0, BLOCK)
    return tl.load(row + column, mask=column < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def _weights_from(
    row: tl.tensor, low: tl.tensor, middle: tl.tensor, high: tl.tensor, maximum: tl.tensor, scale: tl.tensor,
    BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> Any:  # fmt: skip
    """Count the tokens from each of three cutoffs upwards, or sum their unnormalised probabilities."""
    zeros = tl.zeros([BLOCK], tl.float32)
    from_low, from_middle, from_high = zeros, zeros, zeros
    for start in tl.range(0, VOCAB, BLOCK):
        logits = _load(row, start, VOCAB, BLOCK)
        weights = tl.exp((logits - maximum) * scale) if BY_MASS else 1.0
        from_low += tl.where(logits >= low, weights, 0.0)
        from_middle += tl.where(logits >= middle, weights, 0.0)
        from_high += tl.where(logits >= high, weights, 0.0)
    return tl.sum(from_low), tl.sum(from_middle), tl.sum(from_high)


@triton.jit
def _search(
    row: tl.tensor, target: tl.tensor, maximum: tl.tensor, scale: tl.tensor,
    BY_MASS: tl.constexpr, BITS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> Any:  # fmt: skip
    """Return the highest cutoff that keeps a weight of at least `target`."""
    key, step = tl.zeros([], tl.int64), tl.full([], 2 ** (BITS - 2), tl.int64)
    for _ in range(BITS // 2):
        low, middle, high = _weights_from(
            row, _float_of(key + step, BITS), _float_of(key + 2 * step, BITS),
            _float_of(key + 3 * step, BITS), maximum, scale, BY_MASS, VOCAB, BLOCK,
        )  # fmt: skip
        key += step * tl.where(
            high >= target, 3, tl.where(middle >= target, 2, tl.where(low >= target, 1, 0))
        )
        step = step >> 2
    cutoff = _float_of(key, BITS)
    return tl.where(cutoff == cutoff, cutoff, float("-inf"))  # the lowest keys are NaNs


@triton.jit
def _cutoff_kernel(
    logits: tl.tensor, settings: tl.tensor, cutoffs: tl.tensor,
    BITS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, fields = logits + index * VOCAB, settings + index * 4
    temperature, top_k = tl.load(fields), tl.load(fields + 1)
    top_p, min_p = tl.load(fields + 2), tl.load(fields + 3)
    cutoff = float("-inf")
    if temperature > 0:
        maxima = tl.full([BLOCK], float("-inf"), tl.float32)
        for start in tl.range(0, VOCAB, BLOCK):
            maxima = tl.maximum(maxima, _load(row, start, VOCAB, BLOCK))
        maximum, scale = tl.max(maxima), 1 / temperature
        if (top_k > 0) & (top_k < VOCAB):
            cutoff = _search(row, top_k, maximum, scale, False, BITS, VOCAB, BLOCK)
        if top_p < 1:
            mass = _weights_from(row, cutoff, cutoff, cutoff, maximum, scale, True, VOCAB, BLOCK)[0]
            cutoff = tl.maximum(cutoff, _search(row, top_p * mass, maximum, scale, True, BITS, VOCAB, BLOCK))
        if min_p > 0:
            cutoff = tl.maximum(cutoff, maximum + temperature * tl.log(min_p))
        cutoff = tl.minimum(cutoff, maximum)
    tl.store(cutoffs + index, cutoff)


def lowest_kept_logits(logits: Tensor, settings: Tensor) -> Tensor:
    rows, width = logits.shape
    cutoffs = settings.new_empty(rows)
    bits = 16 if logits.dtype == torch.bfloat16 else 32
    _cutoff_kernel[(rows,)](
        logits, settings, cutoffs, bits, width, _BLOCK, num_warps=16, enable_fp_fusion=False
    )
    return cutoffs
