"""What the layers share in one forward pass.

The sampler and the trainer run the same layers. They differ only in the backend, which decides where a token
finds the tokens before it: in the same packed row, or in the KV cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from rlctl.engine.kernels.attention import AttentionSettings
from rlctl.engine.kernels.delta_net.inputs import DeltaNetWeights
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.suites import Kernels
from rlctl.engine.models.architectures.parts import Rope


class MixerBackend(Protocol):
    """The two operations that move information between tokens. `layer` is the decoder layer's index."""

    def attention(self, layer: int, qkv: Tensor, settings: AttentionSettings) -> Tensor: ...

    def delta_net(self, layer: int, projected: Tensor, weights: DeltaNetWeights) -> Tensor: ...


class TrainingBackend:
    """Runs whole packed sequences, differentiably and without a cache."""

    def __init__(self, kernels: Kernels, packing: Packing) -> None:
        self._kernels, self._packing = kernels, packing

    def attention(self, layer: int, qkv: Tensor, settings: AttentionSettings) -> Tensor:
        return self._kernels.attention.train(qkv, settings, self._packing)

    def delta_net(self, layer: int, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
        return self._kernels.delta_net.train(projected, weights, self._packing)


def rope_tables(rotary_emb: nn.Module, rope: Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines that transformers' module computes for some positions.

    Most families repeat the angles for the second half of the rotated values. That half is dropped.
    """
    like = positions.new_empty(0, dtype=torch.float32)
    layer_type = [rope.layer_type] if rope.layer_type else []
    position_ids = positions.expand(3, 1, -1) if rope.is_multimodal else positions[None]
    tables = rotary_emb(like, position_ids, *layer_type)
    cos, sin = (table[0, :, : rope.dim // 2].contiguous() for table in tables)
    return cos, sin


@dataclass(frozen=True)
class ForwardContext:
    cos_sin: Mapping[Rope, tuple[Tensor, Tensor]]
    """The cosines and sines of the tokens' angles, each [tokens, rotated pairs]."""
    backend: MixerBackend
