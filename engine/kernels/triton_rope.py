"""`rowwise.rope` in Triton: QK norm and RoPE, fused into one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS_PER_PROGRAM = 8
_ROWS_PER_PROGRAM = 16  # in the backward pass, which sums the gradient of the norm weights over them
_WARPS = 2


@triton.jit
def _load_halves(start: tl.tensor, mask: tl.tensor, HEAD_DIM: tl.constexpr) -> Any:
    low, mask = tl.broadcast(start + tl.arange(0, HEAD_DIM // 2)[None, :], mask)
    return tl.load(low, mask, 0.0).to(tl.float32), tl.load(low + HEAD_DIM // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    offsets = start + tl.arange(0, HEAD_DIM // 2)[None, :]
    tl.store(offsets, low.to(start.dtype.element_ty), mask)
    tl.store(offsets + HEAD_DIM // 2, high.to(start.dtype.element_ty), mask)


@triton.jit
def _load_cos_sin(
    cosines: tl.tensor, sines: tl.tensor, row: tl.tensor, is_qk: tl.tensor, HEAD_DIM: tl.constexpr
) -> Any:
    """Value heads get a cosine of 1 and a sine of 0, which leaves them as they are."""
    offsets, is_qk = tl.broadcast(row * HEAD_DIM + tl.arange(0, HEAD_DIM // 2)[None, :], is_qk)
    return tl.load(cosines + offsets, is_qk, 1.0), tl.load(sines + offsets, is_qk, 0.0)


@triton.jit
def _load_norm_weights(
    query_norm: tl.tensor, key_norm: tl.tensor, head: tl.tensor, Q_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> Any:
    query_low, query_high = _load_halves(query_norm, head < Q_HEADS, HEAD_DIM)
    key_low, key_high = _load_halves(key_norm, head >= Q_HEADS, HEAD_DIM)
    return query_low + key_low, query_high + key_high


@triton.jit
def _rope_kernel(
    qkv: tl.tensor, cosines: tl.tensor, sines: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid, is_qk = head < Q_HEADS + 2 * KV_HEADS, head < Q_HEADS + KV_HEADS
    offsets = (row * (Q_HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    low, high = _load_halves(qkv + offsets, valid, HEAD_DIM)
    if query_norm is not None:
        rstd = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + EPS)
        low_scale, high_scale = _load_norm_weights(query_norm, key_norm, head, Q_HEADS, HEAD_DIM)
        low = tl.where(is_qk, low * rstd * low_scale, low)
        high = tl.where(is_qk, high * rstd * high_scale, high)
    cos, sin = _load_cos_sin(cosines, sines, row, is_qk, HEAD_DIM)
    _store_halves(out + offsets, low * cos - high * sin, high * cos + low * sin, valid, HEAD_DIM)


@triton.jit(do_not_specialize=["rows"])
def _rope_backward_kernel(
    qkv: tl.tensor, cosines: tl.tensor, sines: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    grad_out: tl.tensor, grad_qkv: tl.tensor, grad_norm: tl.tensor, rows: tl.tensor,
    EPS: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid, is_qk = head < Q_HEADS + 2 * KV_HEADS, head < Q_HEADS + KV_HEADS
    low_sum, high_sum = (
        tl.zeros([BLOCK, HEAD_DIM // 2], tl.float32),
        tl.zeros([BLOCK, HEAD_DIM // 2], tl.float32),
    )
    if query_norm is not None:
        low_scale, high_scale = _load_norm_weights(query_norm, key_norm, head, Q_HEADS, HEAD_DIM)
    for row in range(program * ROWS, tl.minimum(program * ROWS + ROWS, rows)):
        offsets = (row * (Q_HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
        first, second = _load_halves(grad_out + offsets, valid, HEAD_DIM)
        cos, sin = _load_cos_sin(cosines, sines, row, is_qk, HEAD_DIM)
        grad_low, grad_high = first * cos + second * sin, second * cos - first * sin
        if query_norm is not None:
            low, high = _load_halves(qkv + offsets, is_qk, HEAD_DIM)
            rstd = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + EPS)
            low, high = low * rstd, high * rstd
            low_sum, high_sum = low_sum + grad_low * low, high_sum + grad_high * high
            first, second = grad_low * low_scale, grad_high * high_scale
            mean_dot = tl.sum(first * low + second * high, 1, keep_dims=True) / HEAD_DIM
            grad_low = tl.where(is_qk, rstd * (first - low * mean_dot), grad_low)
            grad_high = tl.where(is_qk, rstd * (second - high * mean_dot), grad_high)
        _store_halves(grad_qkv + offsets, grad_low, grad_high, valid, HEAD_DIM)
    if query_norm is not None:
        _store_halves(
            grad_norm + (program * (Q_HEADS + KV_HEADS) + head) * HEAD_DIM, low_sum, high_sum, is_qk, HEAD_DIM
        )


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, eps: float, *qk_norm: Tensor
    ) -> Tensor:
        rows, heads, dim = qkv.shape
        out = torch.empty_like(qkv)
        ctx.constants = (eps, heads - 2 * kv_heads, kv_heads, dim, _HEADS_PER_PROGRAM)
        weights = qk_norm or (None, None)
        _rope_kernel[(rows, triton.cdiv(heads, _HEADS_PER_PROGRAM))](
            qkv, cos, sin, *weights, out, *ctx.constants, num_warps=_WARPS
        )
        ctx.save_for_backward(qkv if qk_norm else None, cos, sin, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, heads, dim = grad_out.shape
        _, q_heads, kv_heads, *_ = ctx.constants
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


def rope(qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, qk_norm: list[Tensor], eps: float) -> Tensor:
    return _Rope.apply(qkv, kv_heads, cos, sin, eps, *qk_norm)  # type: ignore[no-untyped-call, no-any-return]
