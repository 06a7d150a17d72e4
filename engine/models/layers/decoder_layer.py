"""The native decoder layer, composed from the parts that its architecture names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlctl.engine.kernels.moe.inputs import Routing
from rlctl.engine.models.architectures.base import LayerSpec
from rlctl.engine.models.layers.builder import PartBuilder
from rlctl.engine.models.layers.context import ForwardContext
from rlctl.engine.models.layers.feed_forwards import build_feed_forward
from rlctl.engine.models.layers.mixers import build_mixer

_MIXER, _FEED_FORWARD = 0, 1


class LayerOutput(NamedTuple):
    """The hidden state is `x + residual`. The next norm does that addition, as it reads both anyway."""

    x: Tensor
    residual: Tensor
    routing: Routing | None


class DecoderLayer(nn.Module):
    """Replaces one of transformers' decoder layers, and takes over its submodules."""

    def __init__(self, original: nn.Module, index: int, spec: LayerSpec, builder: PartBuilder) -> None:
        super().__init__()
        for name, module in original.named_children():
            self.add_module(name, module)
        self.index = index
        self.mixer = build_mixer(spec.mixer, self, builder)
        self.feed_forward = build_feed_forward(spec.feed_forward, self, builder)
        self.pre_norms = [builder.norm(self, path) for path in spec.pre_norms]
        self.post_norms = [builder.norm(self, path) for path in spec.post_norms]
        self.gradient_checkpointing = False

    def forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> LayerOutput:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            out: LayerOutput = checkpoint(
                lambda hidden: self._forward(hidden, torch.zeros_like(hidden), context),
                x + residual,
                use_reentrant=False,
            )
            return out
        return self._forward(x, residual, context)

    def _forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> LayerOutput:
        x, residual = self._before(_MIXER, x, residual)
        x = self._after(_MIXER, self.mixer(x, self.index, context))
        x, residual = self._before(_FEED_FORWARD, x, residual)
        x, routing = self.feed_forward(x)
        return LayerOutput(self._after(_FEED_FORWARD, x), residual, routing)

    def _before(self, part: int, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of a part, and the new residual."""
        if self.pre_norms:
            return self.pre_norms[part].fused_add(x, residual)
        total = x + residual
        return total, total

    def _after(self, part: int, x: Tensor) -> Tensor:
        return self.post_norms[part](x) if self.post_norms else x
