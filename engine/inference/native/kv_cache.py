"""The memory of the paged cache of keys and values. Page 0 takes the writes of idle rows."""

import torch
from torch import Tensor

from rlctl.engine.kernels.attention import PAGE
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layer import Attend
from rlctl.run.plan import Shape


class PagedKVCache:
    def __init__(self, model: LanguageModel, shape: Shape) -> None:
        self._like: Tensor = next(model.parameters())
        self._shape, self._kernels, self._triton = shape, model.kernels, model.triton
        self.page_bytes = (
            PAGE * 2 * shape.layers * shape.kv_heads * shape.head_dim * self._like.element_size()
        )
        self._addresses = self._like.new_zeros(shape.layers, dtype=torch.int64)
        self._layers: list[Tensor] = []

    def allocate(self, pages: int) -> None:
        size = ((pages + 1) * PAGE, 2 * self._shape.kv_heads, self._shape.head_dim)
        # torch's attention multiplies a masked slot by 0, so it must not be NaN. Triton's never reads it.
        new = self._like.new_empty if self._triton else self._like.new_zeros
        self._layers = [new(size) for _ in range(self._shape.layers)]
        self._addresses.copy_(torch.tensor([layer.data_ptr() for layer in self._layers]))

    def release(self) -> None:
        """Give the memory back, for the trainer. Nothing computed with older weights survives."""
        self._layers = []

    def _of(self, layer: int) -> Tensor:
        return self._addresses[layer] if self._triton else self._layers[layer]

    def storing(self, rows: Tensor, slots: Tensor, attend: Attend) -> Attend:
        """Attention that first copies the keys and values of some rows to their slots."""

        def store_and_attend(layer: int, qkv: Tensor) -> Tensor:
            self._kernels.store(qkv, self._shape.kv_heads, self._of(layer), rows, slots)
            return attend(layer, qkv)

        return store_and_attend

    def decoding(self, table: Tensor, positions: Tensor) -> Attend:
        """Attention for one new token of each sequence. `table` lists their pages."""
        slots = table.gather(1, (positions // PAGE)[:, None])[:, 0].long() * PAGE + positions % PAGE
        return self.storing(
            torch.arange(len(slots), device=slots.device),
            slots,
            lambda layer, qkv: self._kernels.decode(
                qkv, self._shape.kv_heads, self._of(layer), table, positions
            ),
        )

    def extending(self, table: Tensor, slots: Tensor, packing: Packing) -> Attend:
        """Attention for several new tokens of each sequence."""
        return self.storing(
            torch.arange(len(slots), device=slots.device),
            slots,
            lambda layer, qkv: self._kernels.extend(
                qkv, self._shape.kv_heads, self._of(layer), table, packing
            ),
        )
