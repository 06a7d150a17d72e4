"""Qwen3.5 and Qwen3.6, dense and MoE: Gated DeltaNet in most layers, and gated attention in the rest."""

from typing import Any

from rlctl.engine.kernels.activations import GLUS
from rlctl.engine.models.architectures.base import QK_NORM, Architecture, LayerSpec, dense_mlp
from rlctl.engine.models.architectures.parts import (
    Attention,
    GatedDeltaNet,
    GatedMLP,
    MixtureOfExperts,
    Rope,
    SharedExpert,
)


def _mixer(config: Any, index: int) -> Attention | GatedDeltaNet:
    if config.layer_types[index] == "linear_attention":
        return GatedDeltaNet(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            conv_size=config.linear_conv_kernel_dim,
        )
    rotated = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    rope = Rope(rotated, is_multimodal=True)
    return Attention.from_config(config, rope=rope, qk_norm=QK_NORM, output_gate=True)


def _dense_layer(config: Any, index: int) -> LayerSpec:
    return LayerSpec(_mixer(config, index), dense_mlp(config))


def _moe_layer(config: Any, index: int) -> LayerSpec:
    glu = GLUS[config.hidden_act]
    shared_mlp = GatedMLP(
        width=config.shared_expert_intermediate_size,
        glu=glu,
        gate_up_proj=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        down_proj="mlp.shared_expert.down_proj",
    )
    experts = MixtureOfExperts(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        glu=glu,
        shared=SharedExpert(shared_mlp, gate="mlp.shared_expert_gate"),
    )
    return LayerSpec(_mixer(config, index), experts)


QWEN3_5 = Architecture(_dense_layer, layer_types=("linear_attention", "full_attention"), norm_offset=1.0)
QWEN3_5_MOE = QWEN3_5._replace(layer=_moe_layer)
