"""The page tables and the attention schedules of a decode launch, where a CUDA graph can read them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlctl.engine.devices import upload
from rlctl.engine.inference.native.backends import DecodeBackend
from rlctl.engine.inference.native.kv_cache import PagedKVCache
from rlctl.engine.inference.native.sequence import Launch, Sequence
from rlctl.engine.kernels import split_kv
from rlctl.engine.kernels.attention import DecodeLayout


def page_tables(seqs: list[Sequence]) -> list[NDArray[np.int32]]:
    """Return the sequences' page tables for each pool, padded with page 0."""
    padded = []
    for tables in zip(*(seq.pages for seq in seqs), strict=True):
        padded.append(np.zeros((len(seqs), max(map(len, tables))), np.int32))
        for row, table in zip(padded[-1], tables, strict=True):
            row[: len(table)] = table
    return padded


class DecodeLayouts:
    def __init__(self, cache: PagedKVCache, device: torch.device, rows: int, longest: int) -> None:
        self._cache, self._device = cache, device
        self._page_tables = [
            torch.zeros(rows, kind.entries(longest), dtype=torch.int32, device=device) for kind in cache.pools
        ]
        self._addresses = torch.zeros(len(cache.pools), 5, dtype=torch.int64, device=device)
        self._addressed: list[Tensor] = []
        """The tensors at `_addresses`, whose sizes differ from launch to launch."""

    def _schedule_sizes(self, pool: int, width: int) -> tuple[int, int]:
        """A schedule is right for any layer, and is sized for the first layer of its pool."""
        if not self._cache.is_triton or self._cache.pools[pool].is_state:
            return 0, 0
        from rlctl.engine.kernels.triton_paged_attention import schedule_sizes

        part = next(
            part for layer, part in self._cache.attention.items() if self._cache.pool_of[layer] == pool
        )
        return schedule_sizes(part.heads, part.kv_heads, part.head_dim, width)

    def clear(self) -> None:
        """Leave every lane without a tile."""
        lanes = max(self._schedule_sizes(pool, 1)[0] for pool in range(len(self._page_tables)))
        self._addressed = [self._page_tables[0].new_zeros(lanes + 1)]
        self._addresses.fill_(self._addressed[0].data_ptr())

    def release(self) -> None:
        """Free the launch's memory. Its steps must have been launched, but need not have run."""
        self._addressed = []

    def load(self, seqs: list[Sequence], rows: int, launch: Launch) -> None:
        tables = page_tables(seqs)
        for buffer, table in zip(self._page_tables, tables, strict=True):
            buffer[: len(table), : table.shape[1]] = upload(table, self._device)
        if self._cache.is_triton:
            self._load_schedules(seqs, tables, rows, launch)

    def _load_schedules(
        self, seqs: list[Sequence], tables: list[NDArray[np.int32]], rows: int, launch: Launch
    ) -> None:
        fields = [(seq.last_read_position, seq.cached_after(launch) - 1, *seq.prefix) for seq in seqs]
        decoded = split_kv.DecodedSequences(*np.array(fields).T)
        splits = split_kv.splits_for(decoded.last_positions.max() + 1)
        parts = self._cache.attention.values()
        floats = max((split_kv.partial_floats(part.heads, part.head_dim) for part in parts), default=0)
        partials = torch.empty(splits, rows * launch.width, floats, device=self._device)
        self._addressed, addresses = [], np.zeros(self._addresses.shape, np.int64)
        for pool, (kind, table) in enumerate(zip(self._cache.pools, tables, strict=True)):
            if not kind.is_state:
                schedule = split_kv.schedule(
                    decoded, table, kind.window, *self._schedule_sizes(pool, launch.width)
                )
                tensors = [*(upload(array, self._device) for array in schedule), partials]
                addresses[pool] = [tensor.data_ptr() for tensor in tensors]
                self._addressed += tensors
        self._addresses.copy_(upload(addresses, self._device))

    def backend(self, positions: Tensor) -> DecodeBackend:
        """Return the backend for a step of the first rows. `positions` is [rows, tokens]."""
        rows, width = positions.shape
        last_positions = positions.amax(1) if width > 1 else positions.flatten()
        layouts = [
            DecodeLayout(
                table[:rows], positions, last_positions, addresses, self._schedule_sizes(pool, width)[0]
            )
            for pool, (table, addresses) in enumerate(zip(self._page_tables, self._addresses, strict=True))
        ]
        return DecodeBackend(self._cache, layouts)
