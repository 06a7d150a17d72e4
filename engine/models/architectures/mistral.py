"""Mistral: Llama's layer. If the model has a sliding window, every layer uses it."""

from typing import Any

from rlctl.engine.models.architectures.base import Architecture, LayerSpec, dense_mlp
from rlctl.engine.models.architectures.parts import Attention


def _layer(config: Any, index: int) -> LayerSpec:
    return LayerSpec(Attention.from_config(config, window=config.sliding_window), dense_mlp(config))


MISTRAL = Architecture(_layer)
