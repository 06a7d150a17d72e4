"""What a layer does to each token between its products, in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The RMS norm of a sum, and the sum."""
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def rotate(qkv: Tensor, key_heads: int, cos: Tensor, sin: Tensor, norms: list[Tensor], eps: float) -> Tensor:
    """Rotary embeddings on queries and keys, after their RMS norms if `norms` has the two weights."""
    *turning, value = qkv.split([qkv.shape[1] - 2 * key_heads, key_heads, key_heads], 1)
    if norms:
        turning = [F.rms_norm(x, w.shape, w, eps) for x, w in zip(turning, norms, strict=True)]
    both = torch.cat(turning, 1)
    low, high = both.chunk(2, 2)
    turned = both * cos[:, None] + torch.cat([-high, low], 2) * sin[:, None]
    return torch.cat([turned.to(qkv.dtype), value], 1)


class _Silu(torch.autograd.Function):
    """On a CPU, torch's own takes another `exp` for the elements left at the end of each thread's share."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        wide = x.float()
        return (wide / wide.neg().exp_().add_(1)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors)


def gate(gate_and_up: Tensor) -> Tensor:
    """SwiGLU."""
    gates, up = gate_and_up.chunk(2, 1)
    opened: Tensor = _Silu.apply(gates)  # type: ignore[no-untyped-call]
    return opened * up
