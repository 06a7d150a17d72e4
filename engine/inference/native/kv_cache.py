"""The paged KV cache. Page 0 belongs to no sequence: it takes the writes of a CUDA graph's padding rows."""

import math

import torch
from torch import Tensor

from rlctl.engine.kernels.attention import PAGE_SIZE
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layer import Attend


class PagedKVCache:
    def __init__(self, model: LanguageModel) -> None:
        self._like: Tensor = next(model.parameters())
        self._kernels, self._triton = model.kernels, model.triton
        self._kv_heads = model.shape.kv_heads
        self._token_shapes = [spec.mixer.kv_cache_shape(model.shape) for spec in model.layer_specs]
        token_values = sum(math.prod(shape) for shape in self._token_shapes)
        self.page_bytes = PAGE_SIZE * token_values * self._like.element_size()
        self._addresses = self._like.new_zeros(len(self._token_shapes), dtype=torch.int64)
        self._layers: list[Tensor] = []

    def allocate(self, pages: int) -> None:
        # torch's attention multiplies a masked slot by 0, so it must not be NaN. Triton's never reads it.
        new = self._like.new_empty if self._triton else self._like.new_zeros
        self._layers = [new(((pages + 1) * PAGE_SIZE, *shape)) for shape in self._token_shapes]
        self._addresses.copy_(torch.tensor([layer.data_ptr() for layer in self._layers]))

    def release(self) -> None:
        """Free the memory for the trainer. So no key or value from older weights is ever used."""
        self._layers = []

    def _layer_cache(self, layer: int) -> Tensor:
        return self._addresses[layer] if self._triton else self._layers[layer]

    def store_then(self, rows: Tensor, slots: Tensor, attend: Attend) -> Attend:
        """Wrap `attend`, so that it first writes the keys and values of `rows` to their slots."""

        def store_and_attend(layer: int, qkv: Tensor) -> Tensor:
            self._kernels.store_kv(qkv, self._kv_heads, self._layer_cache(layer), rows, slots)
            return attend(layer, qkv)

        return store_and_attend

    def decode_attention(self, page_table: Tensor, positions: Tensor) -> Attend:
        """Return attention for one new token of each sequence."""

        def attend(layer: int, qkv: Tensor) -> Tensor:
            return self._kernels.decode(qkv, self._kv_heads, self._layer_cache(layer), page_table, positions)

        page_starts = page_table.gather(1, (positions // PAGE_SIZE)[:, None])[:, 0].long() * PAGE_SIZE
        slots = page_starts + positions % PAGE_SIZE
        return self.store_then(torch.arange(len(slots), device=slots.device), slots, attend)

    def extend_attention(self, page_table: Tensor, slots: Tensor, packing: Packing) -> Attend:
        """Return attention for several new tokens of each sequence."""

        def attend(layer: int, qkv: Tensor) -> Tensor:
            return self._kernels.extend(qkv, self._kv_heads, self._layer_cache(layer), page_table, packing)

        return self.store_then(torch.arange(len(slots), device=slots.device), slots, attend)
