"""Llama, and SmolLM2, which uses its classes. `attention_bias` and `mlp_bias` turn biases on."""

from typing import Any

from rlctl.engine.models.architectures.base import Architecture, LayerSpec, dense_mlp
from rlctl.engine.models.architectures.parts import Attention


def _layer(config: Any, index: int) -> LayerSpec:
    return LayerSpec(Attention.from_config(config), dense_mlp(config))


LLAMA = Architecture(_layer, layer_types=("full_attention",))
