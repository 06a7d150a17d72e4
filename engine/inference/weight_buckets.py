"""Weights on their way from the trainers to the rollout workers, in buckets of a bounded size.

Each node has both kinds of worker, so a bucket need not leave its node. Buckets alternate between two shared
buffers, so that one can be packed while the other is loaded. Through storage, a bucket is a safetensors file.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from rlctl.engine.inference.shared_buffer import SharedBuffer, aligned_bytes
from rlctl.engine.models import shards


class Bucket(NamedTuple):
    path: Path | None
    """None from a rank that only helped to gather the weights."""
    names: list[str]
    slot: int | None = None
    """Which of the two shared buffers holds the bucket, until the bucket after the next is packed. None if
    the bucket is a file."""


class BucketWriter:
    def __init__(self, max_bytes: int, device: torch.device) -> None:
        self.max_bytes = max_bytes
        self._device = device
        self._buffers: dict[int, SharedBuffer] = {}
        self._sized_for = max_bytes

    def begin(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        if self._sized_for != self.max_bytes:
            self._sized_for = self.max_bytes
            self._buffers.clear()
        self._weights = weights
        self._count = 0
        self._next = next(weights, None)

    def pack(self, folder: Path | None, *, writes: bool) -> Bucket | None:
        """Write the next bucket into a folder, or else into memory. Returns None after the last bucket."""
        names: list[str] = []
        tensors: dict[str, Tensor] = {}
        size = 0
        while self._next and (not names or size + aligned_bytes(self._next[1]) <= self.max_bytes):
            name, tensor = self._next
            names.append(name)
            size += aligned_bytes(tensor)
            if writes:
                tensors[name] = tensor.cpu().contiguous() if folder else tensor
            self._next = next(self._weights, None)
        if not names or not writes:
            return Bucket(None, names) if names else None
        self._count += 1
        if folder:
            path = folder / f"model-{self._count:05}.safetensors"
            shards.write(path, tensors)
            return Bucket(path, names)
        slot = self._count % 2
        if slot not in self._buffers or self._buffers[slot].capacity < size:
            self._buffers.pop(slot, None)  # frees its memory first
            capacity = max(size, self.max_bytes) if self._next else size
            self._buffers[slot] = SharedBuffer.create(capacity, self._device)
        self._buffers[slot].write(tensors)
        return Bucket(self._buffers[slot].path, names, slot)


class BucketReader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[int, SharedBuffer] = {}

    @torch.no_grad()
    def unpack(self, bucket: Bucket, parameters: Mapping[str, Tensor]) -> None:
        path, names, slot = bucket
        assert path
        if slot is None:
            with safe_open(str(path), "pt") as file:
                for name in names:
                    shards.put(parameters[name], file.get_tensor(name))
            return
        if slot not in self._buffers or not self._buffers[slot].is_at(path):
            self._buffers.pop(slot, None)
            self._buffers[slot] = SharedBuffer.open(path, self._device)
        self._buffers[slot].read_into(parameters)
