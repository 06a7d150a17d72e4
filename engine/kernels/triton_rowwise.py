"""Fused add and RMSNorm, and SwiGLU, in Triton. No program's result for a row depends on another row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS_PER_PROGRAM = 16  # in the backward pass, which sums the gradient of the norm weight over them
_SWIGLU_BLOCK = 1024


@triton.jit
def _add_rms_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, totals: tl.tensor,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    valid, offsets = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(x + offsets, valid, 0.0).to(tl.float32) + tl.load(residual + offsets, valid, 0.0).to(
        tl.float32
    )
    rounded = total.to(out.dtype.element_ty)
    tl.store(totals + offsets, rounded, valid)
    total = rounded.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * tl.load(weight + column, valid, 0.0)
    tl.store(out + offsets, normed.to(out.dtype.element_ty), valid)


@triton.jit(do_not_specialize=["rows"])
def _add_rms_norm_backward_kernel(
    totals: tl.tensor, weight: tl.tensor, grad_out: tl.tensor, grad_total: tl.tensor, grad_x: tl.tensor,
    grad_weight: tl.tensor, rows: tl.tensor,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    column, program = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64)
    scale = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    weight_sum = tl.zeros([BLOCK], tl.float32)
    for row in range(program * ROWS, tl.minimum(program * ROWS + ROWS, rows)):
        valid, offsets = column < WIDTH, row * WIDTH + column
        total = tl.load(totals + offsets, valid, 0.0).to(tl.float32)
        grad = tl.load(grad_out + offsets, valid, 0.0).to(tl.float32)
        grad_skip = tl.load(grad_total + offsets, valid, 0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(total * total) / WIDTH + EPS)
        x_hat, grad_x_hat = total * rstd, grad * scale
        gradient = grad_skip + rstd * (grad_x_hat - x_hat * (tl.sum(grad_x_hat * x_hat) / WIDTH))
        tl.store(grad_x + offsets, gradient.to(grad_x.dtype.element_ty), valid)
        weight_sum += grad * x_hat
    tl.store(grad_weight + program * WIDTH + column, weight_sum, column < WIDTH)


def _row_config(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}


class _FusedAddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, totals = torch.empty_like(x), torch.empty_like(x)
        _add_rms_norm_kernel[(len(x),)](x, residual, weight, out, totals, eps, **_row_config(len(weight)))
        ctx.save_for_backward(totals, weight)
        ctx.eps = eps
        return out, totals

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        totals, weight = ctx.saved_tensors
        grad_x = torch.empty_like(totals)
        sums = totals.new_empty(triton.cdiv(len(totals), _ROWS_PER_PROGRAM), len(weight), dtype=torch.float32)
        _add_rms_norm_backward_kernel[(len(sums),)](
            totals, weight, grad_out.contiguous(), grad_total.contiguous(), grad_x, sums, len(totals),
            ctx.eps, ROWS=_ROWS_PER_PROGRAM, **_row_config(len(weight)),
        )  # fmt: skip
        return grad_x, grad_x, sums.sum(0).to(weight.dtype), None


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _FusedAddRMSNorm.apply(x, residual, weight, eps)  # type: ignore[no-untyped-call, no-any-return]


@triton.jit
def _swiglu_kernel(
    gate_up: tl.tensor, out: tl.tensor, grad_gate_up: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """The forward pass writes `out`. The backward pass reads a gradient there and writes `grad_gate_up`."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid, offsets = column < WIDTH, row * 2 * WIDTH + column
    gate, up = (
        tl.load(gate_up + offsets, valid).to(tl.float32),
        tl.load(gate_up + offsets + WIDTH, valid).to(tl.float32),
    )
    sigmoid = tl.sigmoid(gate)
    if BACKWARD:
        grad = tl.load(out + row * WIDTH + column, valid).to(tl.float32) * sigmoid
        tl.store(grad_gate_up + offsets, grad * up * (1 + gate * (1 - sigmoid)), valid)
        tl.store(grad_gate_up + offsets + WIDTH, grad * gate, valid)
    else:
        tl.store(out + row * WIDTH + column, gate * sigmoid * up, valid)


def _launch_swiglu(gate_up: Tensor, out: Tensor, grad_gate_up: Tensor | None) -> None:
    rows, width = out.shape
    _swiglu_kernel[(rows, triton.cdiv(width, _SWIGLU_BLOCK))](
        gate_up, out, grad_gate_up, width, _SWIGLU_BLOCK, grad_gate_up is not None
    )


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _launch_swiglu(gate_up, out, None)
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        grad_out = grad_out.contiguous()
        grad_gate_up = torch.empty_like(gate_up)
        _launch_swiglu(gate_up, grad_out, grad_gate_up)
        return grad_gate_up


def swiglu(gate_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_up)  # type: ignore[no-untyped-call, no-any-return]
