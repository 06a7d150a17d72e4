"""OLMo 3: RMSNorms only after each part, a QK norm over all heads, and a sliding window in most layers."""

from typing import Any

from rlctl.engine.models.architectures.base import QK_NORM, Architecture, LayerSpec, dense_mlp, window_of
from rlctl.engine.models.architectures.parts import Attention, Rope


def _layer(config: Any, index: int) -> LayerSpec:
    head_dim = Attention.from_config(config).head_dim
    attention = Attention.from_config(
        config,
        rope=Rope(head_dim, config.layer_types[index]),
        window=window_of(config, index),
        qk_norm=QK_NORM,
        qk_norm_spans_heads=True,
    )
    post_norms = ("post_attention_layernorm", "post_feedforward_layernorm")
    return LayerSpec(attention, dense_mlp(config), pre_norms=(), post_norms=post_norms)


OLMO3 = Architecture(_layer)
