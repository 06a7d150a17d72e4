"""The sampler's three `MixerBackend`s. They differ in what a forward pass reads from the cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlctl.engine.inference.native.kv_cache import PagedKVCache
from rlctl.engine.kernels.attention import PAGE_SIZE, AttentionSettings, DecodeLayout
from rlctl.engine.kernels.delta_net.inputs import DeltaNetState, DeltaNetWeights
from rlctl.engine.kernels.packing import Packing


class Writes(NamedTuple):
    """What a forward pass stores in one pool: the keys and values of rows, or the final states of spans."""

    sources: Tensor
    slots: Tensor


class _CacheBackend:
    def __init__(self, cache: PagedKVCache, writes: list[Writes]) -> None:
        self._cache, self._kernels, self._writes = cache, cache.kernels, writes

    def _store_kv(self, layer: int, qkv: Tensor, settings: AttentionSettings) -> Tensor:
        """Store a layer's new keys and values, and return its cache."""
        (cache,) = self._cache.handles(layer)
        writes = self._writes[self._cache.pool_of[layer]]
        self._kernels.attention.store_kv(qkv, settings.kv_heads, cache, *writes)
        return cache

    def _store_states(self, layer: int, states: DeltaNetState) -> None:
        spans, slots = self._writes[self._cache.pool_of[layer]]
        for cached, state in zip(self._cache.tensors[layer], states, strict=True):
            cached.index_copy_(0, slots, state.index_select(0, spans))


class PrefillBackend(_CacheBackend):
    """Runs sequences from their first token, so it reads nothing from the cache."""

    def __init__(self, cache: PagedKVCache, writes: list[Writes], packing: Packing) -> None:
        super().__init__(cache, writes)
        self._packing = packing

    def attention(self, layer: int, qkv: Tensor, settings: AttentionSettings) -> Tensor:
        self._store_kv(layer, qkv, settings)
        return self._kernels.attention.prefill(qkv, settings, self._packing)

    def delta_net(self, layer: int, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
        out, states = self._kernels.delta_net.prefill(projected, weights, self._packing, None)
        self._store_states(layer, states)
        return out


class ExtendBackend(_CacheBackend):
    """Runs several new tokens of each sequence, after those that the cache has."""

    def __init__(
        self, cache: PagedKVCache, writes: list[Writes], packing: Packing, page_tables: list[Tensor]
    ) -> None:
        super().__init__(cache, writes)
        self._packing, self._page_tables = packing, page_tables

    def attention(self, layer: int, qkv: Tensor, settings: AttentionSettings) -> Tensor:
        cache = self._store_kv(layer, qkv, settings)
        page_table = self._page_tables[self._cache.pool_of[layer]]
        return self._kernels.attention.extend(qkv, settings, cache, page_table, self._packing)

    def delta_net(self, layer: int, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
        slots = self._writes[self._cache.pool_of[layer]].slots
        initial = DeltaNetState(*(cached.index_select(0, slots) for cached in self._cache.tensors[layer]))
        out, states = self._kernels.delta_net.prefill(projected, weights, self._packing, initial)
        self._store_states(layer, states)
        return out


class DecodeBackend(_CacheBackend):
    """Runs each sequence's last token and drafts. A CUDA graph can capture it, from its construction on.

    Padding writes to page 0. A model with a recurrent state can run only one token of each sequence.
    """

    def __init__(self, cache: PagedKVCache, layouts: list[DecodeLayout]) -> None:
        """`layouts` has an entry for each pool."""
        positions = layouts[0].positions
        rows, writes = torch.arange(positions.numel(), device=positions.device), []
        is_padding, entries = positions < 0, positions.clamp(min=0) // PAGE_SIZE
        for kind, layout in zip(cache.pools, layouts, strict=True):
            slots = layout.page_table
            if not kind.is_state:
                slots = torch.add(positions % PAGE_SIZE, slots.gather(1, entries), alpha=PAGE_SIZE)
            writes.append(Writes(rows, slots.masked_fill(is_padding, 0).flatten()))
        super().__init__(cache, writes)
        self._layouts = layouts

    def attention(self, layer: int, qkv: Tensor, settings: AttentionSettings) -> Tensor:
        cache = self._store_kv(layer, qkv, settings)
        return self._kernels.attention.decode(qkv, settings, cache, self._layouts[self._cache.pool_of[layer]])

    def delta_net(self, layer: int, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
        slots = self._writes[self._cache.pool_of[layer]].slots
        return self._kernels.delta_net.decode(
            projected, weights, DeltaNetState(*self._cache.handles(layer)), slots
        )
