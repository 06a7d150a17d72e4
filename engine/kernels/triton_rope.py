"""`rowwise.rope` in Triton: QK norm and RoPE, fused into one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.rowwise import NormSettings
from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

_HEADS_PER_PROGRAM = 8
_ROWS_PER_PROGRAM = 16  # in the backward pass, which sums the gradient of the norm weights over them
_WARPS = 2


@triton.jit
def _half_columns(HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr) -> Any:
    """Split a head into two halves that RoPE pairs up. Values that are not rotated fill the end of each."""
    pair = tl.arange(0, HEAD_DIM // 2)[None, :]
    if PAIRS == HEAD_DIM // 2:
        low, high = pair, pair + PAIRS
    else:
        low, high = (
            pair + tl.where(pair < PAIRS, 0, PAIRS),
            pair + tl.where(pair < PAIRS, PAIRS, HEAD_DIM // 2),
        )
    return low, high


@triton.jit
def _load_halves(start: tl.tensor, columns: tl.tuple, mask: tl.tensor) -> Any:
    low, mask = tl.broadcast(start + columns[0], mask)
    high, mask = tl.broadcast(start + columns[1], mask)
    return tl.load(low, mask, 0.0).to(tl.float32), tl.load(high, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(
    start: tl.tensor, columns: tl.tuple, low: tl.tensor, high: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(start + columns[0], low.to(start.dtype.element_ty), mask)
    tl.store(start + columns[1], high.to(start.dtype.element_ty), mask)


@triton.jit
def _load_cos_sin(
    cosines: tl.tensor, sines: tl.tensor, row: tl.tensor, is_qk: tl.tensor, HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> Any:  # fmt: skip
    """What is not rotated, such as a value head, gets a cosine of 1 and a sine of 0."""
    pair = tl.arange(0, HEAD_DIM // 2)[None, :]
    offsets, rotated = tl.broadcast(row * PAIRS + pair, is_qk & (pair < PAIRS))
    return tl.load(cosines + offsets, rotated, 1.0), tl.load(sines + offsets, rotated, 0.0)


@triton.jit
def _load_norm_scales(
    query_norm: tl.tensor, key_norm: tl.tensor, columns: tl.tuple, head: tl.tensor, Q_HEADS: tl.constexpr,
    OFFSET: tl.constexpr,
) -> Any:  # fmt: skip
    query_low, query_high = _load_halves(query_norm, columns, head < Q_HEADS)
    key_low, key_high = _load_halves(key_norm, columns, head >= Q_HEADS)
    return query_low + key_low + OFFSET, query_high + key_high + OFFSET


@DependentLaunch
@triton.jit
def _rope_kernel(
    qkv: tl.tensor, cosines: tl.tensor, sines: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr, OFFSET: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid, is_qk = head < Q_HEADS + 2 * KV_HEADS, head < Q_HEADS + KV_HEADS
    columns = _half_columns(HEAD_DIM, PAIRS)
    offsets = (row * (Q_HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    low, high = _load_halves(qkv + offsets, columns, valid)
    if query_norm is not None:
        rstd = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + EPS)
        low_scale, high_scale = _load_norm_scales(query_norm, key_norm, columns, head, Q_HEADS, OFFSET)
        low = tl.where(is_qk, low * rstd * low_scale, low)
        high = tl.where(is_qk, high * rstd * high_scale, high)
    cos, sin = _load_cos_sin(cosines, sines, row, is_qk, HEAD_DIM, PAIRS)
    _store_halves(out + offsets, columns, low * cos - high * sin, high * cos + low * sin, valid)


@triton.jit(do_not_specialize=["rows"])
def _rope_backward_kernel(
    qkv: tl.tensor, cosines: tl.tensor, sines: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    grad_out: tl.tensor, grad_qkv: tl.tensor, grad_norm: tl.tensor, rows: tl.tensor,
    EPS: tl.constexpr, OFFSET: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid, is_qk = head < Q_HEADS + 2 * KV_HEADS, head < Q_HEADS + KV_HEADS
    columns = _half_columns(HEAD_DIM, PAIRS)
    low_sum, high_sum = (
        tl.zeros([BLOCK, HEAD_DIM // 2], tl.float32),
        tl.zeros([BLOCK, HEAD_DIM // 2], tl.float32),
    )
    if query_norm is not None:
        low_scale, high_scale = _load_norm_scales(query_norm, key_norm, columns, head, Q_HEADS, OFFSET)
    for row in range(program * ROWS, tl.minimum(program * ROWS + ROWS, rows)):
        offsets = (row * (Q_HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
        first, second = _load_halves(grad_out + offsets, columns, valid)
        cos, sin = _load_cos_sin(cosines, sines, row, is_qk, HEAD_DIM, PAIRS)
        grad_low, grad_high = first * cos + second * sin, second * cos - first * sin
        if query_norm is not None:
            low, high = _load_halves(qkv + offsets, columns, is_qk)
            rstd = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + EPS)
            low, high = low * rstd, high * rstd
            low_sum, high_sum = low_sum + grad_low * low, high_sum + grad_high * high
            first, second = grad_low * low_scale, grad_high * high_scale
            mean_dot = tl.sum(first * low + second * high, 1, keep_dims=True) / HEAD_DIM
            grad_low = tl.where(is_qk, rstd * (first - low * mean_dot), grad_low)
            grad_high = tl.where(is_qk, rstd * (second - high * mean_dot), grad_high)
        _store_halves(grad_qkv + offsets, columns, grad_low, grad_high, valid)
    if query_norm is not None:
        _store_halves(
            grad_norm + (program * (Q_HEADS + KV_HEADS) + head) * HEAD_DIM, columns, low_sum, high_sum, is_qk
        )


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        kv_heads: int,
        cos: Tensor,
        sin: Tensor,
        settings: NormSettings,
        *qk_norm: Tensor,
    ) -> Tensor:
        rows, heads, dim = qkv.shape
        out = torch.empty_like(qkv)
        ctx.constants = (*settings, heads - 2 * kv_heads, kv_heads, dim, cos.shape[1], _HEADS_PER_PROGRAM)
        weights = qk_norm or (None, None)
        _rope_kernel[(rows, triton.cdiv(heads, _HEADS_PER_PROGRAM))](
            qkv, cos, sin, *weights, out, *ctx.constants, num_warps=_WARPS
        )
        ctx.save_for_backward(qkv if qk_norm else None, cos, sin, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, heads, dim = grad_out.shape
        _, _, q_heads, kv_heads, *_ = ctx.constants
        saved = ctx.saved_tensors
        grad_qkv = grad_out.new_empty(grad_out.shape)
        sums = grad_out.new_empty(
            triton.cdiv(rows, _ROWS_PER_PROGRAM), q_heads + kv_heads, dim, dtype=torch.float32
        )
        _rope_backward_kernel[(len(sums), triton.cdiv(heads, _HEADS_PER_PROGRAM))](
            *saved, grad_out.contiguous(), grad_qkv, sums, rows, *ctx.constants, _ROWS_PER_PROGRAM,
            num_warps=_WARPS,
        )  # fmt: skip
        grad_norms = () if saved[0] is None else sums.sum(0).split([q_heads, kv_heads])
        return grad_qkv, None, None, None, None, *(part.sum(0).to(grad_out.dtype) for part in grad_norms)


def rope(
    qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, qk_norm: list[Tensor], settings: NormSettings
) -> Tensor:
    return _Rope.apply(qkv, kv_heads, cos, sin, settings, *qk_norm)  # type: ignore[no-untyped-call, no-any-return]
