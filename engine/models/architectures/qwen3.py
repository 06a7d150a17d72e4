"""Dense Qwen3: Llama's layer, with an RMSNorm on each query head and each key head."""

from typing import Any

from rlctl.engine.models.architectures.base import QK_NORM, Architecture, LayerSpec, dense_mlp, window_of
from rlctl.engine.models.architectures.parts import Attention


def _layer(config: Any, index: int) -> LayerSpec:
    attention = Attention.from_config(config, qk_norm=QK_NORM, window=window_of(config, index))
    return LayerSpec(attention, dense_mlp(config))


QWEN3 = Architecture(_layer)
