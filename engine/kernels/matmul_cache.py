"""Remembers the rows that a matmul has computed on a CPU, until its weights change.

In a run that is exactly on-policy, the trainer's forward pass multiplies the same rows by the same weights as
the sampler did, and the sampler repeats the rows of sequences that begin alike. A stored output is used only
for an input with the same bits. The matmul must be batch-invariant, and the cache then changes no result.
"""

from collections.abc import Callable

import torch
from torch import Tensor


class MatmulCache:
    def __init__(self, capacity: int, in_features: int, out_features: int, dtype: torch.dtype) -> None:
        """`capacity` counts rows. An input row must fill a whole number of 64-bit words."""
        self._inputs = torch.empty(capacity, in_features, dtype=dtype)
        self._outputs = torch.empty(capacity, out_features, dtype=dtype)
        self._slots: dict[int, int] = {}
        """The place of each stored row, by the checksum of its input."""
        self.packed_weight: Tensor | None = None
        """The weight in the layout of oneDNN's kernel, once a call has needed that."""

    def clear(self) -> None:
        """Forget everything that depends on the weights."""
        self._slots.clear()
        self.packed_weight = None

    def apply(self, multiply: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Return `multiply(rows)`, calling it only on the rows that are new. A full cache starts again."""
        words = rows.contiguous().view(torch.int64)
        checksums: list[int] = words.sum(1).tolist()
        new = {checksum: index for index, checksum in enumerate(checksums) if checksum not in self._slots}
        start, end = len(self._slots), len(self._slots) + len(new)
        if end > len(self._inputs):
            self._slots.clear()
            return self.apply(multiply, rows) if start else multiply(rows)
        if new:
            all_are_new = len(new) == len(checksums)
            inputs = rows if all_are_new else rows.index_select(0, torch.tensor(list(new.values())))
            outputs = multiply(inputs)
            self._inputs[start:end] = inputs
            self._outputs[start:end] = outputs
            self._slots.update(zip(new, range(start, end), strict=True))
            if all_are_new:
                return outputs
        slots = torch.tensor([self._slots[checksum] for checksum in checksums], dtype=torch.int64)
        if not torch.equal(self._inputs.view(torch.int64).index_select(0, slots), words):
            return multiply(rows)  # two different rows have the same checksum
        return self._outputs.index_select(0, slots)
