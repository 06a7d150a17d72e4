"""The gated RMSNorm of each value head. `mixed` is the result of the delta rule."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.delta_net.inputs import DeltaNetWeights
from rlctl.engine.kernels.delta_net.triton_layout import fast_sigmoid, load_rows, store_rows, sum_squares
from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

NORM_CONFIG = {"ROWS": 4, "num_warps": 1}
GRAD_NORM_CONFIG = {"ROWS": 16, "num_warps": 4}


@DependentLaunch
@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    mixed: tl.tensor, projected: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    row = (tl.program_id(0) // HEADS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, column = row < rows, tl.program_id(0) % HEADS * DIM + tl.arange(0, DIM)
    x = load_rows(mixed + column, row, valid, HEADS * DIM).to(tl.float32)
    gate = load_rows(projected + (WIDTH - HEADS * (DIM + 2)) + column, row, valid, WIDTH).to(tl.float32)
    scale = tl.load(weight + tl.arange(0, DIM)).to(tl.float32)[None, :]
    normed = x * tl.rsqrt(sum_squares(x) / DIM + EPS) * scale
    store_rows(out + column, row, valid, HEADS * DIM, normed * (gate * fast_sigmoid(gate)))


@triton.jit(do_not_specialize=["rows"])
def _grad_norm_kernel(
    mixed: tl.tensor, projected: tl.tensor, weight: tl.tensor, grad_out: tl.tensor, grad_mixed: tl.tensor,
    grad_projected: tl.tensor, grad_weight: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) // HEADS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, column = row < rows, tl.program_id(0) % HEADS * DIM + tl.arange(0, DIM)
    gate_column = WIDTH - HEADS * (DIM + 2) + column
    x = load_rows(mixed + column, row, valid, HEADS * DIM).to(tl.float32)
    gate = load_rows(projected + gate_column, row, valid, WIDTH).to(tl.float32)
    grad = load_rows(grad_out + column, row, valid, HEADS * DIM).to(tl.float32)
    scale = tl.load(weight + tl.arange(0, DIM)).to(tl.float32)[None, :]
    rstd, sigmoid = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS), fast_sigmoid(gate)
    x_hat, grad_normed = x * rstd, grad * gate * sigmoid
    grad_gate = grad * x_hat * scale * sigmoid * (1 + gate * (1 - sigmoid))
    store_rows(grad_projected + gate_column, row, valid, WIDTH, grad_gate)
    grad_x_hat = grad_normed * scale
    grad_x = rstd * (grad_x_hat - x_hat * (tl.sum(grad_x_hat * x_hat, 1, keep_dims=True) / DIM))
    store_rows(grad_mixed + column, row, valid, HEADS * DIM, grad_x)
    if grad_weight is not None:
        tl.store(grad_weight + tl.program_id(0) * DIM + tl.arange(0, DIM), tl.sum(grad_normed * x_hat, 0))


def gated_norm(mixed: Tensor, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
    heads, out = len(weights.a_log), torch.empty_like(mixed)
    _norm_kernel[(triton.cdiv(len(mixed), NORM_CONFIG["ROWS"]) * heads,)](
        mixed, projected, weights.norm, out, len(mixed), heads, len(weights.norm), projected.shape[1],
        weights.eps, **NORM_CONFIG, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def gated_norm_backward(
    mixed: Tensor, projected: Tensor, weights: DeltaNetWeights, grad_out: Tensor, grad_projected: Tensor,
    needs_grad_weight: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Write the gate's columns of `grad_projected`. Return the gradients of `mixed` and of the weight."""
    heads, grad_mixed = len(weights.a_log), torch.empty_like(mixed)
    programs = triton.cdiv(len(mixed), GRAD_NORM_CONFIG["ROWS"]) * heads
    sums = mixed.new_empty(programs, len(weights.norm), dtype=torch.float32) if needs_grad_weight else None
    _grad_norm_kernel[(programs,)](
        mixed, projected, weights.norm, grad_out, grad_mixed, grad_projected, sums, len(mixed), heads,
        len(weights.norm), projected.shape[1], weights.eps, **GRAD_NORM_CONFIG,
    )  # fmt: skip
    return grad_mixed, None if sums is None else sums.sum(0)
