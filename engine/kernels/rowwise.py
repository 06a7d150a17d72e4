"""RMSNorm, RoPE and gated activations in plain torch. Each works on one token at a time.

On a CPU, torch's sigmoid, SiLU and GELU use another `exp` at the end of each thread's elements, so their bits
depend on the batch. The forward passes here are built from `exp` itself, which is batch-invariant.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.engine.kernels.activations import GELU_CUBIC, GELU_LINEAR, Glu


class NormSettings(NamedTuple):
    eps: float
    offset: float = 0.0
    """An RMSNorm scales by `offset + weight`."""


def rms_norm(x: Tensor, weight: Tensor, settings: NormSettings) -> Tensor:
    if not settings.offset:
        return F.rms_norm(x, weight.shape, weight, settings.eps)
    return F.rms_norm(x.float(), weight.shape, weight.float() + settings.offset, settings.eps).to(x.dtype)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, settings: NormSettings
) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of `x + residual`, and that sum, which is the new residual."""
    total = x + residual
    return rms_norm(total, weight, settings), total


def rope(
    qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, qk_norm: list[Tensor], settings: NormSettings
) -> Tensor:
    """Apply RoPE to the queries and keys. `qk_norm` is empty, or has the weights of their RMSNorms.

    `cos` and `sin` are [tokens, pairs]. Only the first `2 * pairs` values of a head are rotated.
    """
    *parts, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if qk_norm:
        parts = [rms_norm(x, weight, settings) for x, weight in zip(parts, qk_norm, strict=True)]
    pairs = cos.shape[1]
    low, high, rest = torch.cat(parts, 1).split([pairs, pairs, qkv.shape[2] - 2 * pairs], 2)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)
    return torch.cat([rotated.to(qkv.dtype), value], 1)


def split_gate(projected: Tensor, query_heads: int) -> tuple[Tensor, Tensor]:
    """Return `qkv` and the output gates, given a projection in which a gate follows each query head."""
    gated_query, kv = projected.split([2 * query_heads, projected.shape[1] - 2 * query_heads], 1)
    query, gate = gated_query.unflatten(1, (query_heads, 2)).unbind(2)
    return torch.cat([query, kv], 1), gate


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, form: Glu) -> Tensor:
        ctx.save_for_backward(x)
        ctx.form = form
        x_float = x.float()
        slope = x_float.square().mul_(-GELU_CUBIC).sub_(GELU_LINEAR) if form.is_gelu else -form.alpha
        return (x_float / (x_float * slope).exp_().add_(1)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        if ctx.form.is_gelu:
            return torch.ops.aten.gelu_backward(grad_out, x, approximate="tanh"), None
        return torch.ops.aten.silu_backward(grad_out, x if ctx.form.alpha == 1 else x * ctx.form.alpha), None


def glu(gate_up: Tensor, form: Glu) -> Tensor:
    """Apply a gated activation, from [tokens, 2 * width] to [tokens, width]."""
    gate, up = gate_up.unflatten(1, (-1, 2)).unbind(2) if form.interleaved else gate_up.chunk(2, 1)
    if form.limit is not None:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    activated: Tensor = _Activation.apply(gate, form)  # type: ignore[no-untyped-call]
    return activated * (up + form.up_offset if form.up_offset else up)


class _Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = x.float().neg().exp_().add_(1).reciprocal_().to(x.dtype)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        return torch.ops.aten.sigmoid_backward(grad_out, *ctx.saved_tensors)


def sigmoid(x: Tensor) -> Tensor:
    """Compute a batch-invariant sigmoid, on any device."""
    return _Sigmoid.apply(x) if x.is_cpu else x.sigmoid()  # type: ignore[no-untyped-call]
