"""RMSNorm, RoPE and SwiGLU in plain torch. Each works on one token at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of `x + residual`, and that sum, which is the new residual."""
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def rope(qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, qk_norm: list[Tensor], eps: float) -> Tensor:
    """Apply RoPE to the queries and keys. `qk_norm` is empty, or has the weights of their RMSNorms."""
    *parts, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if qk_norm:
        parts = [F.rms_norm(x, w.shape, w, eps) for x, w in zip(parts, qk_norm, strict=True)]
    query_key = torch.cat(parts, 1)
    low, high = query_key.chunk(2, 2)
    rotated = query_key * cos[:, None] + torch.cat([-high, low], 2) * sin[:, None]
    return torch.cat([rotated.to(qkv.dtype), value], 1)


class _Silu(torch.autograd.Function):
    """A batch-invariant SiLU. On a CPU, torch's uses another `exp` at the end of each thread's elements."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        x_float = x.float()
        return (x_float / x_float.neg().exp_().add_(1)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        return torch.ops.aten.silu_backward(grad_out, *ctx.saved_tensors)


def swiglu(gate_up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, where `gate` and `up` are the halves of each row."""
    gate, up = gate_up.chunk(2, 1)
    activated: Tensor = _Silu.apply(gate)  # type: ignore[no-untyped-call]
    return activated * up
