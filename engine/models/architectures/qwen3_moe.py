"""Qwen3-MoE: Qwen3's attention, with experts in place of some or all of the MLPs."""

from typing import Any

from rlctl.engine.kernels.activations import GLUS
from rlctl.engine.models.architectures.base import QK_NORM, Architecture, LayerSpec, dense_mlp
from rlctl.engine.models.architectures.parts import Attention, MixtureOfExperts


def _layer(config: Any, index: int) -> LayerSpec:
    attention = Attention.from_config(config, qk_norm=QK_NORM, window=config.sliding_window)
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step or not config.num_experts:
        return LayerSpec(attention, dense_mlp(config))
    experts = MixtureOfExperts(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        glu=GLUS[config.hidden_act],
        normalize=config.norm_topk_prob,
    )
    return LayerSpec(attention, experts)


QWEN3_MOE = Architecture(_layer)
