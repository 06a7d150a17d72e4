"""The tensors of the cache: KV pages for attention, and each sequence's state for Gated DeltaNet.

Page 0 of a pool belongs to no sequence: it takes the writes of padding, and of sequences that have ended.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rlctl.engine.inference.native.page_allocator import PoolKind
from rlctl.engine.kernels.attention import PAGE_SIZE
from rlctl.engine.kernels.delta_net.inputs import DeltaNetSizes
from rlctl.engine.kernels.suites import Kernels
from rlctl.engine.models.architectures.parts import Attention, GatedDeltaNet
from rlctl.engine.models.language_model import LanguageModel


class _Buffer(NamedTuple):
    page_shape: tuple[int, ...]
    """The shape of one page. Pages are concatenated along the first dimension."""
    dtype: torch.dtype


def _layout(
    mixer: Attention | GatedDeltaNet, kernels: Kernels, dtype: torch.dtype
) -> tuple[PoolKind, list[_Buffer]]:
    if isinstance(mixer, Attention):
        return PoolKind(mixer.window), [_Buffer((PAGE_SIZE, 2 * mixer.kv_heads, mixer.head_dim), dtype)]
    conv = _Buffer((1, mixer.conv_size - 1, mixer.channels), dtype)
    sizes = DeltaNetSizes(mixer.key_heads, mixer.value_heads, mixer.key_dim, mixer.value_dim, mixer.conv_size)
    recurrent = _Buffer((1, mixer.value_heads, kernels.delta_net.state_floats(sizes, dtype)), torch.float32)
    return PoolKind(is_state=True), [conv, recurrent]


class PagedKVCache:
    def __init__(self, model: LanguageModel, layers: range, draft_layers: Iterable[Attention] = ()) -> None:
        """Of the model's layers, only `layers` get tensors. The pools are those of the whole model."""
        self._like: Tensor = model.hf.get_input_embeddings().weight
        self.kernels, self.is_triton = model.kernels, model.triton
        mixers = [*(spec.mixer for spec in model.layer_specs), *draft_layers]
        self._layouts = [_layout(mixer, self.kernels, self._like.dtype) for mixer in mixers]
        for layer in range(len(model.layer_specs)):
            if layer not in layers:
                self._layouts[layer][1].clear()
        self.attention = {layer: mixer for layer, mixer in enumerate(mixers) if isinstance(mixer, Attention)}
        self.page_bytes: Counter[PoolKind] = Counter()
        """The bytes of a page of each pool, over all of the pool's layers."""
        for kind, buffers in self._layouts:
            self.page_bytes[kind] += sum(math.prod(shape) * dtype.itemsize for shape, dtype in buffers)
        self.pools = list(self.page_bytes)
        self.pool_of = [self.pools.index(kind) for kind, _ in self._layouts]
        """The index of each layer's pool."""
        self.tensors: list[list[Tensor]] = []
        """Each layer's keys and values, or its convolution state and recurrent state."""
        self._counts = [len(buffers) for _, buffers in self._layouts]
        self._addresses = self._like.new_zeros(sum(self._counts), dtype=torch.int64)

    def allocate(self, sizes: Mapping[PoolKind, int]) -> None:
        # torch's attention multiplies a masked slot by 0, so it must not be NaN. Triton's never reads it.
        new = self._like.new_empty if self.is_triton else self._like.new_zeros
        self.tensors = [
            [new(((sizes[kind] + 1) * shape[0], *shape[1:]), dtype=dtype) for shape, dtype in buffers]
            for kind, buffers in self._layouts
        ]
        self._addresses.copy_(torch.tensor([tensor.data_ptr() for layer in self.tensors for tensor in layer]))

    def release(self) -> None:
        """Free the memory for the trainer. So no key, value or state from older weights is ever used."""
        self.tensors = []

    def handles(self, layer: int) -> list[Tensor]:
        """Return a layer's tensors as the kernels take them. Triton's kernels take their addresses."""
        if not self.is_triton:
            return self.tensors[layer]
        first = sum(self._counts[:layer])
        return list(self._addresses[first : first + self._counts[layer]])
