"""`rowwise.glu` in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.activations import GELU_CUBIC, GELU_LINEAR, Glu
from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

_BLOCK = 1024
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


@DependentLaunch
@triton.jit
def _glu_kernel(
    gate_up: tl.tensor, out: tl.tensor, grad_gate_up: tl.tensor,
    IS_GELU: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The forward pass writes `out`. The backward pass reads a gradient there and writes `grad_gate_up`."""
    wait_for_previous_kernel()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid, offsets = column < WIDTH, row * 2 * WIDTH + column
    if INTERLEAVED:
        both = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
        pairs = tl.load(gate_up + row * 2 * WIDTH + both, both < 2 * WIDTH).to(tl.float32)
        gate, up = tl.split(tl.reshape(pairs, [BLOCK, 2]))
    else:
        gate = tl.load(gate_up + offsets, valid).to(tl.float32)
        up = tl.load(gate_up + offsets + WIDTH, valid).to(tl.float32)
    if LIMIT is not None:  # `where` keeps a NaN, which `minimum` would hide
        gate_clamped, up_clamped = gate > LIMIT, tl.abs(up) > LIMIT
        gate = tl.where(gate_clamped, LIMIT, gate)
        up = tl.where(up_clamped, tl.where(up > 0, LIMIT, -LIMIT), up)
    up += UP_OFFSET
    if IS_GELU:
        sigmoid = tl.sigmoid(gate * (_GELU_LINEAR + _GELU_CUBIC * gate * gate))
        slope = _GELU_LINEAR + 3 * _GELU_CUBIC * gate * gate
    else:
        sigmoid, slope = tl.sigmoid(gate * ALPHA), ALPHA
    if grad_gate_up is None:
        tl.store(out + row * WIDTH + column, gate * sigmoid * up, valid)
    else:
        grad = tl.load(out + row * WIDTH + column, valid).to(tl.float32) * sigmoid
        grad_gate, grad_up = grad * up * (1 + gate * slope * (1 - sigmoid)), grad * gate
        if LIMIT is not None:
            grad_gate, grad_up = tl.where(gate_clamped, 0.0, grad_gate), tl.where(up_clamped, 0.0, grad_up)
        if INTERLEAVED:
            tl.store(
                grad_gate_up + row * 2 * WIDTH + both, tl.interleave(grad_gate, grad_up), both < 2 * WIDTH
            )
        else:
            tl.store(grad_gate_up + offsets, grad_gate, valid)
            tl.store(grad_gate_up + offsets + WIDTH, grad_up, valid)


def _launch(gate_up: Tensor, out: Tensor, grad_gate_up: Tensor | None, form: Glu) -> None:
    rows, width = out.shape
    block = min(_BLOCK, triton.next_power_of_2(width))
    _glu_kernel[(rows, triton.cdiv(width, block))](
        gate_up, out, grad_gate_up, *form, width, block, num_warps=max(1, block // 256)
    )


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, form: Glu) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _launch(gate_up, out, None, form)
        ctx.save_for_backward(gate_up)
        ctx.form = form
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        grad_gate_up = torch.empty_like(gate_up)
        _launch(gate_up, grad_out.contiguous(), grad_gate_up, ctx.form)
        return grad_gate_up, None


def glu(gate_up: Tensor, form: Glu) -> Tensor:
    return _GatedActivation.apply(gate_up, form)  # type: ignore[no-untyped-call, no-any-return]
