"""RMSNorm in Triton, alone or fused with the residual addition. No row's result depends on another row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.rowwise import NormSettings
from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

_ROWS_PER_PROGRAM = 16  # in the backward pass, which sums the gradient of the norm weight over them
_STAGES = 3  # of the backward pass's loads. Rows of over 4,096 values would not fit in shared memory


@DependentLaunch
@triton.jit
def _rms_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, totals: tl.tensor,
    EPS: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    column = tl.arange(0, BLOCK)
    valid, offsets = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(x + offsets, valid, 0.0).to(tl.float32)
    if residual is not None:
        rounded = (total + tl.load(residual + offsets, valid, 0.0).to(tl.float32)).to(out.dtype.element_ty)
        tl.store(totals + offsets, rounded, valid)
        total = rounded.to(tl.float32)
    scale = tl.load(weight + column, valid, 0.0).to(tl.float32) + OFFSET
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * scale
    tl.store(out + offsets, normed.to(out.dtype.element_ty), valid)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward_kernel(
    totals: tl.tensor, weight: tl.tensor, grad_out: tl.tensor, grad_total: tl.tensor, grad_x: tl.tensor,
    grad_weight: tl.tensor, rows: tl.tensor,
    EPS: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    column, program = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64)
    scale = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
    weight_sum = tl.zeros([BLOCK], tl.float32)
    for row in tl.range(program * ROWS, tl.minimum(program * ROWS + ROWS, rows), num_stages=STAGES):
        valid, offsets = column < WIDTH, row * WIDTH + column
        total = tl.load(totals + offsets, valid, 0.0).to(tl.float32)
        grad = tl.load(grad_out + offsets, valid, 0.0).to(tl.float32)
        grad_skip = 0.0
        if grad_total is not None:
            grad_skip = tl.load(grad_total + offsets, valid, 0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(total * total) / WIDTH + EPS)
        x_hat, grad_x_hat = total * rstd, grad * scale
        gradient = grad_skip + rstd * (grad_x_hat - x_hat * (tl.sum(grad_x_hat * x_hat) / WIDTH))
        tl.store(grad_x + offsets, gradient.to(grad_x.dtype.element_ty), valid)
        weight_sum += grad * x_hat
    tl.store(grad_weight + program * WIDTH + column, weight_sum, column < WIDTH)


def _row_config(width: int, warp_columns: int = 256) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // warp_columns))}


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, settings: NormSettings
    ) -> tuple[Tensor, Tensor | None]:
        out, totals = torch.empty_like(x), None if residual is None else torch.empty_like(x)
        _rms_norm_kernel[(len(x),)](x, residual, weight, out, totals, *settings, **_row_config(len(weight)))
        ctx.save_for_backward(x if totals is None else totals, weight)
        ctx.settings = settings
        return out, totals

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        totals, weight = ctx.saved_tensors
        grad_x = torch.empty_like(totals)
        sums = totals.new_empty(triton.cdiv(len(totals), _ROWS_PER_PROGRAM), len(weight), dtype=torch.float32)
        grad_total = None if grad_total is None else grad_total.contiguous()
        _rms_norm_backward_kernel[(len(sums),)](
            totals, weight, grad_out.contiguous(), grad_total, grad_x, sums, len(totals), *ctx.settings,
            ROWS=_ROWS_PER_PROGRAM, STAGES=_STAGES if len(weight) <= 4096 else 1,
            **_row_config(len(weight), warp_columns=512),
        )  # fmt: skip
        return grad_x, None if grad_total is None else grad_x, sums.sum(0).to(weight.dtype), None


def rms_norm(x: Tensor, weight: Tensor, settings: NormSettings) -> Tensor:
    return _RMSNorm.apply(x.contiguous(), None, weight, settings)[0]  # type: ignore[no-untyped-call, no-any-return]


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, settings: NormSettings
) -> tuple[Tensor, Tensor]:
    return _RMSNorm.apply(x, residual, weight, settings)  # type: ignore[no-untyped-call, no-any-return]
