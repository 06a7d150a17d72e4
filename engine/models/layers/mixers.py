"""The parts that move information between tokens: attention and Gated DeltaNet."""

import torch
from torch import Tensor, nn

from rlctl.engine.kernels.attention import AttentionSettings
from rlctl.engine.kernels.delta_net.inputs import DeltaNetWeights
from rlctl.engine.kernels.rowwise import sigmoid
from rlctl.engine.models.architectures import parts
from rlctl.engine.models.layers.builder import PartBuilder, parameter
from rlctl.engine.models.layers.context import ForwardContext


class SelfAttention:
    def __init__(self, part: parts.Attention, owner: nn.Module, builder: PartBuilder) -> None:
        self._part = part
        self.qkv_proj = builder.projection(owner, *part.qkv_proj)
        self.o_proj = builder.projection(owner, part.o_proj)
        self._qk_norm = [builder.norm(owner, path) for path in part.qk_norm]
        self._sinks = parameter(owner, part.sinks) if part.sinks else lambda: None
        self._kernels, self._norm_settings = builder.kernels, builder.norm_settings

    def __call__(self, x: Tensor, layer: int, context: ForwardContext) -> Tensor:
        part = self._part
        qkv = self.qkv_proj(x).unflatten(1, (-1, part.head_dim))
        if part.output_gate:
            qkv, gate = self._kernels.split_gate(qkv, part.heads)
        settings = AttentionSettings(part.kv_heads, part.scale, part.window, self._sinks())
        out = context.backend.attention(layer, self._norm_and_rotate(qkv, context), settings)
        if part.output_gate:
            out = out * sigmoid(gate)
        return self.o_proj(out.flatten(1))

    def _norm_and_rotate(self, qkv: Tensor, context: ForwardContext) -> Tensor:
        """A QK norm of single heads is fused with RoPE. Any other QK norm runs first."""
        part, norms = self._part, self._qk_norm
        if norms and (part.qk_norm_spans_heads or not part.rope):
            *query_key, value = qkv.split([part.heads, part.kv_heads, part.kv_heads], 1)
            normed = [
                norm(x.reshape(-1, len(norm.weight()))).view_as(x)
                for x, norm in zip(query_key, norms, strict=True)
            ]
            qkv, norms = torch.cat([*normed, value], 1), []
        if not part.rope:
            return qkv
        weights = [norm.weight() for norm in norms]
        return self._kernels.rope(
            qkv, part.kv_heads, *context.cos_sin[part.rope], weights, self._norm_settings
        )


class GatedDeltaNet:
    def __init__(self, part: parts.GatedDeltaNet, owner: nn.Module, builder: PartBuilder) -> None:
        self.in_proj = builder.projection(owner, *part.in_proj)
        self.out_proj = builder.projection(owner, part.out_proj)
        self._parameters = [
            parameter(owner, path) for path in (part.conv, part.a_log, part.dt_bias, part.norm)
        ]
        self._eps, self._key_heads = builder.norm_settings.eps, part.key_heads

    def __call__(self, x: Tensor, layer: int, context: ForwardContext) -> Tensor:
        conv, a_log, dt_bias, norm = (look_up() for look_up in self._parameters)
        weights = DeltaNetWeights(conv.squeeze(1), a_log, dt_bias, norm, self._eps, self._key_heads)
        return self.out_proj(context.backend.delta_net(layer, self.in_proj(x), weights))


def build_mixer(
    part: parts.Attention | parts.GatedDeltaNet, owner: nn.Module, builder: PartBuilder
) -> SelfAttention | GatedDeltaNet:
    if isinstance(part, parts.Attention):
        return SelfAttention(part, owner, builder)
    return GatedDeltaNet(part, owner, builder)
