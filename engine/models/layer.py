"""The native decoder layer, composed from the parts that its architecture names.

The sampler and the trainer run the same layer, and differ only in where attention finds its keys. The parts
are not modules: they compute with the parameters of transformers' modules, so the names stay.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.kernels.suites import Kernels
from rlctl.engine.models.architectures import parts
from rlctl.engine.models.architectures.base import LayerSpec
from rlctl.run.plan import ModelShape

Attend = Callable[[int, Tensor], Tensor]
"""Computes attention, given a layer's index and its queries, keys and values."""


@dataclass(frozen=True)
class ForwardContext:
    """What the layers share in one forward pass."""

    cos: Tensor
    sin: Tensor
    attend: Attend


class PartBuilder:
    """Builds the parts of one model, and collects their projections."""

    def __init__(self, shape: ModelShape, kernels: Kernels, projection_class: type[Projection]) -> None:
        self.shape = shape
        self.kernels = kernels
        self.projections: list[Projection] = []
        self._projection_class = projection_class

    def build(self, part: parts.Part, owner: nn.Module) -> Any:
        """Build a part over the submodules of `owner`."""
        return _IMPLEMENTATIONS[type(part)](part, owner, self)

    def projection(self, owner: Any, *paths: str) -> Projection:
        projection = self._projection_class(*(owner.get_submodule(path) for path in paths))
        self.projections.append(projection)
        return projection


class FusedAddRMSNorm:
    def __init__(self, part: parts.RMSNorm, owner: Any, builder: PartBuilder) -> None:
        self._norm = owner.get_submodule(part.module)
        self._kernel = builder.kernels.fused_add_rms_norm

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernel(x, residual, self._norm.weight, self._norm.variance_epsilon)


class SelfAttention:
    def __init__(self, part: parts.Attention, owner: Any, builder: PartBuilder) -> None:
        self.qkv_proj = builder.projection(owner, *part.qkv_proj)
        self.o_proj = builder.projection(owner, part.o_proj)
        self._qk_norm = [owner.get_submodule(path) for path in part.qk_norm]
        self._eps = self._qk_norm[0].variance_epsilon if self._qk_norm else 0.0
        self._shape = builder.shape
        self._rope = builder.kernels.rope

    def __call__(self, x: Tensor, layer_index: int, context: ForwardContext) -> Tensor:
        qkv = self.qkv_proj(x).unflatten(1, (-1, self._shape.head_dim))
        qk_norm = [norm.weight for norm in self._qk_norm]
        qkv = self._rope(qkv, self._shape.kv_heads, context.cos, context.sin, qk_norm, self._eps)
        return self.o_proj(context.attend(layer_index, qkv).flatten(1))


class DenseMLP:
    def __init__(self, part: parts.SwiGLU, owner: Any, builder: PartBuilder) -> None:
        self.gate_up_proj = builder.projection(owner, *part.gate_up_proj)
        self.down_proj = builder.projection(owner, part.down_proj)
        self.swiglu = builder.kernels.swiglu

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.swiglu(self.gate_up_proj(x)))


_IMPLEMENTATIONS: dict[type[parts.Part], Callable[[Any, nn.Module, PartBuilder], Any]] = {
    parts.RMSNorm: FusedAddRMSNorm,
    parts.Attention: SelfAttention,
    parts.SwiGLU: DenseMLP,
}


class DecoderLayer(nn.Module):
    """Replaces one of transformers' decoder layers, and takes over its submodules."""

    def __init__(self, original: nn.Module, index: int, spec: LayerSpec, builder: PartBuilder) -> None:
        super().__init__()
        for name, module in original.named_children():
            self.add_module(name, module)
        self.index = index
        self.mixer_norm = builder.build(spec.mixer_norm, self)
        self.mixer = builder.build(spec.mixer, self)
        self.feed_forward_norm = builder.build(spec.feed_forward_norm, self)
        self.feed_forward = builder.build(spec.feed_forward, self)
        self.gradient_checkpointing = False

    def forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The hidden state is `x + residual`. The next norm does that addition, as it reads both anyway."""
        if self.gradient_checkpointing and torch.is_grad_enabled():
            out: tuple[Tensor, Tensor] = checkpoint(
                lambda hidden: self._forward(hidden, torch.zeros_like(hidden), context),
                x + residual,
                use_reentrant=False,
            )
            return out
        return self._forward(x, residual, context)

    def _forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x, residual = self.mixer_norm(x, residual)
        x = self.mixer(x, self.index, context)
        x, residual = self.feed_forward_norm(x, residual)
        return self.feed_forward(x), residual
