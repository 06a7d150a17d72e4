"""`rowwise.split_gate` in Triton. torch's strided copies and concatenation take five times as long."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

_HEADS_PER_PROGRAM = 8


@DependentLaunch
@triton.jit
def _split_gate_kernel(
    projected: tl.tensor, qkv: tl.tensor, gate: tl.tensor,
    Q_HEADS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the HEADS heads of a row of `projected` to `qkv` and `gate`, or in the backward pass back."""
    wait_for_previous_kernel()
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column, is_paired = tl.arange(0, HEAD_DIM)[None, :], head < 2 * Q_HEADS
    is_gate = is_paired & (head % 2 == 1)
    is_qkv = (head < HEADS) & ~is_gate
    whole = projected + (row * HEADS + head) * HEAD_DIM + column
    in_qkv = (
        qkv + (row * (HEADS - Q_HEADS) + tl.where(is_paired, head // 2, head - Q_HEADS)) * HEAD_DIM + column
    )
    in_gate = gate + (row * Q_HEADS + head // 2) * HEAD_DIM + column
    if BACKWARD:
        tl.store(whole, tl.where(is_gate, tl.load(in_gate, is_gate), tl.load(in_qkv, is_qkv)), head < HEADS)
    else:
        values = tl.load(whole, head < HEADS)
        tl.store(in_qkv, values, is_qkv)
        tl.store(in_gate, values, is_gate)


def _launch(projected: Tensor, qkv: Tensor, gate: Tensor, *, backward: bool) -> None:
    rows, heads, head_dim = projected.shape
    _split_gate_kernel[(rows, triton.cdiv(heads, _HEADS_PER_PROGRAM))](
        projected, qkv, gate, gate.shape[1], heads, head_dim, _HEADS_PER_PROGRAM, backward
    )


class _SplitGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, query_heads: int) -> tuple[Tensor, Tensor]:
        rows, heads, head_dim = projected.shape
        qkv = projected.new_empty(rows, heads - query_heads, head_dim)
        gate = projected.new_empty(rows, query_heads, head_dim)
        _launch(projected, qkv, gate, backward=False)
        return qkv, gate

    @staticmethod
    def backward(ctx: Any, grad_qkv: Tensor, grad_gate: Tensor) -> tuple[Tensor, None]:
        rows, heads, head_dim = grad_qkv.shape
        grad = grad_qkv.new_empty(rows, heads + grad_gate.shape[1], head_dim)
        _launch(grad, grad_qkv.contiguous(), grad_gate.contiguous(), backward=True)
        return grad, None


def split_gate(projected: Tensor, query_heads: int) -> tuple[Tensor, Tensor]:
    return _SplitGate.apply(projected, query_heads)  # type: ignore[no-untyped-call, no-any-return]
