"""A Llama-like decoder layer over transformers' parameters, in fewer and row-independent operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.kernels.suites import Kernels

Attend = Callable[[int, Tensor], Tensor]
"""Attention, given a layer's index and its queries, keys and values."""


@dataclass(frozen=True)
class Pass:
    """What the layers share in one forward pass."""

    cos: Tensor
    sin: Tensor
    attend: Attend


class Layer(nn.Module):
    def __init__(self, original: Any, kernels: Kernels, projection: type[Projection]) -> None:
        """It takes over the modules of transformers' layer, so parameters keep their names."""
        super().__init__()
        attention, mlp = self.self_attn, self.mlp = original.self_attn, original.mlp
        self.input_layernorm = original.input_layernorm
        self.post_attention_layernorm = original.post_attention_layernorm
        self._kernels, self._eps = kernels, original.input_layernorm.variance_epsilon
        self._head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        self.projections = (
            projection(attention.q_proj, attention.k_proj, attention.v_proj),
            projection(attention.o_proj),
            projection(mlp.gate_proj, mlp.up_proj),
            projection(mlp.down_proj),
        )
        self.recomputes = False

    def forward(self, x: Tensor, residual: Tensor, shared: Pass) -> tuple[Tensor, Tensor]:
        """The stream is `x + residual`. That addition is left to the next norm, which reads both anyway."""
        if self.recomputes and torch.is_grad_enabled():
            out: tuple[Tensor, Tensor] = checkpoint(
                lambda kept: self._run(kept, torch.zeros_like(kept), shared),
                x + residual,
                use_reentrant=False,
            )
            return out
        return self._run(x, residual, shared)

    def _run(self, x: Tensor, residual: Tensor, shared: Pass) -> tuple[Tensor, Tensor]:
        kernels, attention, (to_qkv, from_heads, widen, narrow) = (
            self._kernels,
            self.self_attn,
            self.projections,
        )
        x, residual = kernels.fused_add_rms_norm(x, residual, self.input_layernorm.weight, self._eps)
        qkv = to_qkv(x).unflatten(1, (-1, attention.head_dim))
        key_heads, norms = attention.config.num_key_value_heads, [norm.weight for norm in self._head_norms]
        qkv = kernels.rotate(qkv, key_heads, shared.cos, shared.sin, norms, self._eps)
        x = from_heads(shared.attend(attention.layer_idx, qkv).flatten(1))
        x, residual = kernels.fused_add_rms_norm(x, residual, self.post_attention_layernorm.weight, self._eps)
        return narrow(kernels.gate(widen(x))), residual
