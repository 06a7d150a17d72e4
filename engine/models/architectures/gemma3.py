"""Gemma 3: RMSNorms before and after each part, and a sliding window in most layers.

transformers' embedding module scales the embeddings.
"""

from typing import Any

from rlctl.engine.kernels.activations import GLUS
from rlctl.engine.models.architectures.base import QK_NORM, Architecture, LayerSpec, window_of
from rlctl.engine.models.architectures.parts import Attention, GatedMLP, Rope


def _layer(config: Any, index: int) -> LayerSpec:
    attention = Attention.from_config(
        config,
        scale=config.query_pre_attn_scalar**-0.5,
        rope=Rope(config.head_dim, config.layer_types[index]),
        window=window_of(config, index),
        qk_norm=QK_NORM,
    )
    return LayerSpec(
        attention,
        GatedMLP(config.intermediate_size, GLUS[config.hidden_activation]),
        pre_norms=("input_layernorm", "pre_feedforward_layernorm"),
        post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    )


def _check_config(config: Any) -> str:
    keys = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    return next((f"it sets {key}" for key in keys if getattr(config, key)), "")


GEMMA3 = Architecture(_layer, norm_offset=1.0, activation_key="hidden_activation", check_config=_check_config)
