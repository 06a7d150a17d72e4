"""`rowwise.add_norm` and `rowwise.gate` on CUDA, each as one pass over memory. A row has its own programs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS_PER_SUM = 16  # the gradient of a norm's weight is summed over this many rows by one program
_GATE_BLOCK = 1024


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    real, place = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(x + place, real, 0.0).to(tl.float32) + tl.load(residual + place, real, 0.0).to(tl.float32)
    rounded = total.to(out.dtype.element_ty)
    tl.store(totals + place, rounded, real)
    total = rounded.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * tl.load(weight + column, real, 0.0)
    tl.store(out + place, normed.to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["rows"])
def _add_norm_backward(
    totals: tl.tensor,
    weight: tl.tensor,
    by_out: tl.tensor,
    by_total: tl.tensor,
    by_x: tl.tensor,
    by_weight: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    column, program = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64)
    scale, summed = (
        tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32),
        tl.zeros([BLOCK], tl.float32),
    )
    for row in range(program * ROWS, tl.minimum(program * ROWS + ROWS, rows)):
        real, place = column < WIDTH, row * WIDTH + column
        total = tl.load(totals + place, real, 0.0).to(tl.float32)
        incoming = tl.load(by_out + place, real, 0.0).to(tl.float32)
        passing = tl.load(by_total + place, real, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(total * total) / WIDTH + EPS)
        unit, by_unit = total * inverse, incoming * scale
        gradient = passing + inverse * (by_unit - unit * (tl.sum(by_unit * unit) / WIDTH))
        tl.store(by_x + place, gradient.to(by_x.dtype.element_ty), real)
        summed += incoming * unit
    tl.store(by_weight + program * WIDTH + column, summed, column < WIDTH)


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, totals = torch.empty_like(x), torch.empty_like(x)
        _add_norm[(len(x),)](x, residual, weight, out, totals, eps, **_whole_row(len(weight)))
        ctx.save_for_backward(totals, weight)
        ctx.eps = eps
        return out, totals

    @staticmethod
    def backward(ctx: Any, by_out: Tensor, by_total: Tensor) -> tuple[Tensor | None, ...]:
        totals, weight = ctx.saved_tensors
        by_x = torch.empty_like(totals)
        sums = totals.new_empty(triton.cdiv(len(totals), _ROWS_PER_SUM), len(weight), dtype=torch.float32)
        _add_norm_backward[(len(sums),)](
            totals, weight, by_out.contiguous(), by_total.contiguous(), by_x, sums, len(totals), ctx.eps,
            ROWS=_ROWS_PER_SUM, **_whole_row(len(weight)),
        )  # fmt: skip
        return by_x, by_x, sums.sum(0).to(weight.dtype), None


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _AddNorm.apply(x, residual, weight, eps)  # type: ignore[no-untyped-call, no-any-return]


@triton.jit
def _gate(
    both: tl.tensor,
    out: tl.tensor,
    by_both: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Forwards it writes `out`. Backwards `out` holds its gradient, and it writes `by_both`."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, place = column < WIDTH, row * 2 * WIDTH + column
    gate, up = tl.load(both + place, real).to(tl.float32), tl.load(both + place + WIDTH, real).to(tl.float32)
    share = tl.sigmoid(gate)
    if BACKWARD:
        incoming = tl.load(out + row * WIDTH + column, real).to(tl.float32) * share
        tl.store(by_both + place, incoming * up * (1 + gate * (1 - share)), real)
        tl.store(by_both + place + WIDTH, incoming * gate, real)
    else:
        tl.store(out + row * WIDTH + column, gate * share * up, real)


def _run_gate(both: Tensor, out: Tensor, by_both: Tensor | None) -> None:
    rows, width = out.shape
    _gate[(rows, triton.cdiv(width, _GATE_BLOCK))](
        both, out, by_both, width, _GATE_BLOCK, by_both is not None
    )


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        _run_gate(both, out := both.new_empty(len(both), both.shape[1] // 2), None)
        ctx.save_for_backward(both)
        return out

    @staticmethod
    def backward(ctx: Any, by_out: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        _run_gate(both, by_out.contiguous(), by_both := torch.empty_like(both))
        return by_both


def gate(gate_and_up: Tensor) -> Tensor:
    return _Gate.apply(gate_and_up)  # type: ignore[no-untyped-call, no-any-return]
