"""`rowwise.rotate` on CUDA: the norms of queries and keys and their rotation, as one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS = 8  # of one token, in one program
_ROWS_PER_SUM = 16
_WARPS = 2


@triton.jit
def _halves(start: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> Any:
    low, mask = tl.broadcast(start + tl.arange(0, DIM // 2)[None, :], mask)
    return tl.load(low, mask, 0.0).to(tl.float32), tl.load(low + DIM // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, DIM: tl.constexpr
) -> None:
    place = start + tl.arange(0, DIM // 2)[None, :]
    tl.store(place, low.to(start.dtype.element_ty), mask)
    tl.store(place + DIM // 2, high.to(start.dtype.element_ty), mask)


@triton.jit
def _angles(
    cosines: tl.tensor, sines: tl.tensor, row: tl.tensor, turning: tl.tensor, DIM: tl.constexpr
) -> Any:
    """Values are turned by nothing."""
    place, turning = tl.broadcast(row * DIM + tl.arange(0, DIM // 2)[None, :], turning)
    return tl.load(cosines + place, turning, 1.0), tl.load(sines + place, turning, 0.0)


@triton.jit
def _scales(
    query_norm: tl.tensor, key_norm: tl.tensor, head: tl.tensor, QUERIES: tl.constexpr, DIM: tl.constexpr
) -> Any:
    query_low, query_high = _halves(query_norm, head < QUERIES, DIM)
    key_low, key_high = _halves(key_norm, head >= QUERIES, DIM)
    return query_low + key_low, query_high + key_high


@triton.jit
def _rotate(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    real, turning = head < QUERIES + 2 * KEYS, head < QUERIES + KEYS
    place = (row * (QUERIES + 2 * KEYS) + head) * DIM
    low, high = _halves(qkv + place, real, DIM)
    if query_norm is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + EPS)
        low_scale, high_scale = _scales(query_norm, key_norm, head, QUERIES, DIM)
        low = tl.where(turning, low * inverse * low_scale, low)
        high = tl.where(turning, high * inverse * high_scale, high)
    cos, sin = _angles(cosines, sines, row, turning, DIM)
    _store_halves(out + place, low * cos - high * sin, high * cos + low * sin, real, DIM)


@triton.jit(do_not_specialize=["rows"])
def _rotate_backward(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    by_out: tl.tensor,
    by_qkv: tl.tensor,
    by_norm: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    real, turning = head < QUERIES + 2 * KEYS, head < QUERIES + KEYS
    low_sum, high_sum = tl.zeros([HEADS, DIM // 2], tl.float32), tl.zeros([HEADS, DIM // 2], tl.float32)
    if query_norm is not None:
        low_scale, high_scale = _scales(query_norm, key_norm, head, QUERIES, DIM)
    for row in range(program * ROWS, tl.minimum(program * ROWS + ROWS, rows)):
        place = (row * (QUERIES + 2 * KEYS) + head) * DIM
        first, second = _halves(by_out + place, real, DIM)
        cos, sin = _angles(cosines, sines, row, turning, DIM)
        by_low, by_high = first * cos + second * sin, second * cos - first * sin
        if query_norm is not None:
            low, high = _halves(qkv + place, turning, DIM)
            inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + EPS)
            low, high = low * inverse, high * inverse
            low_sum, high_sum = low_sum + by_low * low, high_sum + by_high * high
            first, second = by_low * low_scale, by_high * high_scale
            along = tl.sum(first * low + second * high, 1, keep_dims=True) / DIM
            by_low = tl.where(turning, inverse * (first - low * along), by_low)
            by_high = tl.where(turning, inverse * (second - high * along), by_high)
        _store_halves(by_qkv + place, by_low, by_high, real, DIM)
    if query_norm is not None:
        _store_halves(by_norm + (program * (QUERIES + KEYS) + head) * DIM, low_sum, high_sum, turning, DIM)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, key_heads: int, cos: Tensor, sin: Tensor, eps: float, *norms: Tensor
    ) -> Tensor:
        (rows, heads, dim), out = qkv.shape, torch.empty_like(qkv)
        ctx.constants = (eps, heads - 2 * key_heads, key_heads, dim, _HEADS)
        weights = norms or (None, None)
        _rotate[(rows, triton.cdiv(heads, _HEADS))](
            qkv, cos, sin, *weights, out, *ctx.constants, num_warps=_WARPS
        )
        ctx.save_for_backward(qkv if norms else None, cos, sin, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, by_out: Tensor) -> tuple[Tensor | None, ...]:
        (rows, heads, dim), (_, queries, keys, *_) = by_out.shape, ctx.constants
        saved, by_qkv = ctx.saved_tensors, by_out.new_empty(by_out.shape)
        sums = by_out.new_empty(triton.cdiv(rows, _ROWS_PER_SUM), queries + keys, dim, dtype=torch.float32)
        _rotate_backward[(len(sums), triton.cdiv(heads, _HEADS))](
            *saved, by_out.contiguous(), by_qkv, sums, rows, *ctx.constants, _ROWS_PER_SUM, num_warps=_WARPS
        )
        by_head = () if saved[0] is None else sums.sum(0).split([queries, keys])
        return by_qkv, None, None, None, None, *(part.sum(0).to(by_out.dtype) for part in by_head)


def rotate(qkv: Tensor, key_heads: int, cos: Tensor, sin: Tensor, norms: list[Tensor], eps: float) -> Tensor:
    return _Rotate.apply(qkv, key_heads, cos, sin, eps, *norms)  # type: ignore[no-untyped-call, no-any-return]
