"""What the layers share in one forward pass.

The sampler and the trainer run the same layers. They differ only in the backend, which decides where a token
finds the tokens before it: in the same packed row, or in the KV cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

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


@dataclass(frozen=True)
class ForwardContext:
    cos_sin: Mapping[Rope, tuple[Tensor, Tensor]]
    """The cosines and sines of the tokens' angles, each [tokens, rotated pairs]."""
    backend: MixerBackend
