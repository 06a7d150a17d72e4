"""The paged cache of keys and values."""

import numpy as np
import torch
from torch import Tensor

from rlctl.engine.kernels import attention
from rlctl.engine.kernels.attention import PAGE
from rlctl.engine.models.language_model import Attend, LanguageModel
from rlctl.plan import Shape


class PagedCache:
    """Pages are counted by their users, so a group can share its prompt's. Page 0 takes idle rows' writes."""

    def __init__(self, model: LanguageModel, shape: Shape) -> None:
        self._like: Tensor = next(model.parameters())
        self._shape = shape
        self.page_bytes = (
            PAGE * 2 * shape.layers * shape.kv_heads * shape.head_dim * self._like.element_size()
        )
        self._addresses = self._like.new_zeros(shape.layers, dtype=torch.int64)
        self._triton = model.triton
        self.release()

    def allocate(self, pages: int) -> None:
        size = ((pages + 1) * PAGE, 2, self._shape.kv_heads, self._shape.head_dim)
        # Zeros, since a masked slot is still multiplied by 0, and must not be NaN.
        self._layers: list[Tensor] = [self._like.new_zeros(size) for _ in range(self._shape.layers)]
        self._addresses.copy_(torch.tensor([layer.data_ptr() for layer in self._layers]))
        self._users = np.zeros(pages + 1, np.int64)
        self._free: list[int] = list(range(pages, 0, -1))
        self.pages = pages

    def release(self) -> None:
        """Give the memory back, for the trainer. Nothing computed with older weights survives."""
        self._layers, self._free, self.pages = [], [], 0

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def take(self, count: int, users: int = 1) -> list[int]:
        pages = [self._free.pop() for _ in range(count)]
        self._users[pages] = users
        return pages

    def give_back(self, pages: list[int]) -> None:
        self._users[pages] -= 1
        self._free.extend(page for page in pages if self._users[page] == 0)

    def store(self, layer: int, key: Tensor, value: Tensor, slots: Tensor) -> None:
        if self._triton:
            from rlctl.engine.kernels import triton_attention

            triton_attention.store(key, value, self._addresses[layer], slots)
        else:
            self._layers[layer][slots] = torch.stack([key, value], dim=1)

    def decoding(self, table: Tensor, positions: Tensor) -> Attend:
        """Attention for one new token per sequence, which is stored first. `table` lists their pages."""
        slots = table.gather(1, (positions // PAGE)[:, None])[:, 0].long() * PAGE + positions % PAGE

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self.store(layer, key, value, slots)
            if not self._triton:
                return attention.paged(query, self._layers[layer], table, positions, scale)
            from rlctl.engine.kernels import triton_attention

            return triton_attention.paged(
                query, self._addresses[layer], table, positions, key.shape[1], scale
            )

        return attend
