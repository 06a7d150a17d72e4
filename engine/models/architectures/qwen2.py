"""Qwen2 and Qwen2.5: Llama's layer, with biases on the query, key and value projections."""

from typing import Any

from rlctl.engine.models.architectures.base import Architecture, LayerSpec, dense_mlp, window_of
from rlctl.engine.models.architectures.parts import Attention


def _layer(config: Any, index: int) -> LayerSpec:
    return LayerSpec(Attention.from_config(config, window=window_of(config, index)), dense_mlp(config))


QWEN2 = Architecture(_layer)
