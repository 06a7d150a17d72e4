"""The parts that a decoder layer is made of. `models/layer.py` has the forward pass of each.

A part names modules by their paths in transformers' decoder layer. A linear module's bias is used if the
module has one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from rlctl.run.plan import ModelShape


class Part(ABC):
    @abstractmethod
    def modules(self) -> tuple[str, ...]:
        """Return the paths of the modules whose parameters this part uses."""

    @abstractmethod
    def activation_values(self, shape: ModelShape) -> int:
        """Count the values that the backward pass needs saved, per token."""

    def why_unsupported(self, config: Any) -> str:
        """Return why this part cannot serve a transformers configuration, or "" if it can."""
        return ""


class TokenMixer(Part):
    """A part that moves information between tokens, and so keeps state during generation."""

    @abstractmethod
    def kv_cache_shape(self, shape: ModelShape) -> tuple[int, ...]:
        """Return the shape of what one token adds to this layer's KV cache."""


@dataclass(frozen=True)
class Attention(TokenMixer):
    """Full causal grouped-query attention with RoPE."""

    qkv_proj: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    o_proj: str = "self_attn.o_proj"
    qk_norm: tuple[str, str] | tuple[()] = ()
    """The RMSNorms of each query head and each key head, which come before RoPE."""

    def modules(self) -> tuple[str, ...]:
        return *self.qkv_proj, self.o_proj, *self.qk_norm

    def activation_values(self, shape: ModelShape) -> int:
        return (3 * shape.heads + 4 * shape.kv_heads) * shape.head_dim

    def kv_cache_shape(self, shape: ModelShape) -> tuple[int, ...]:
        return 2 * shape.kv_heads, shape.head_dim

    def why_unsupported(self, config: Any) -> str:
        rope_type = config.rope_parameters["rope_type"]
        if rope_type in ("dynamic", "longrope"):
            return f"{rope_type} RoPE depends on the longest sequence in the batch"
        return ""


@dataclass(frozen=True)
class SwiGLU(Part):
    """A dense MLP: `down_proj(silu(gate_proj(x)) * up_proj(x))`."""

    gate_up_proj: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down_proj: str = "mlp.down_proj"

    def modules(self) -> tuple[str, ...]:
        return *self.gate_up_proj, self.down_proj

    def activation_values(self, shape: ModelShape) -> int:
        return 4 * shape.intermediate

    def why_unsupported(self, config: Any) -> str:
        return "" if config.hidden_act == "silu" else f"its activation is {config.hidden_act}, not silu"


@dataclass(frozen=True)
class RMSNorm(Part):
    """An RMSNorm that scales by its weight, fused with the residual addition before it."""

    module: str

    def modules(self) -> tuple[str, ...]:
        return (self.module,)

    def activation_values(self, shape: ModelShape) -> int:
        return 2 * shape.hidden
