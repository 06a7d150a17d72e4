"""SmolLM3: Llama's layer, without RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

from rlctl.engine.models.architectures.base import Architecture, LayerSpec, dense_mlp, window_of
from rlctl.engine.models.architectures.parts import Attention


def _layer(config: Any, index: int) -> LayerSpec:
    attention = Attention.from_config(config, window=window_of(config, index))
    uses_rope = config.no_rope_layers[index]  # despite the name, 1 means that the layer has RoPE
    return LayerSpec(attention if uses_rope else replace(attention, rope=None), dense_mlp(config))


SMOLLM3 = Architecture(_layer)
