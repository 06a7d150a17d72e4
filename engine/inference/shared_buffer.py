"""A buffer in host memory that one process fills with tensors, and that others on its node read.

It is a memfd, which the readers open through /proc: it needs no space in /dev/shm, and is freed with the last
process that maps it. `servers/inside/rlctl_weights.py` describes the layout, since servers read it too.
"""

import json
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from rlctl.engine.devices import PinnedMemory
from rlctl.engine.inference.servers.inside import rlctl_weights
from rlctl.engine.models.shards import local_shard
from rlctl.system.liveness import note_progress

_ALIGNMENT = 64


def aligned_bytes(tensor: Tensor) -> int:
    """Return the room that a tensor takes in a buffer."""
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


class SharedBuffer:
    """Mapping and page-locking a buffer take longer than copying through it, so a buffer is reused."""

    def __init__(self, file: int, device: torch.device) -> None:
        """Map the tensors' part of an open buffer. This object closes `file`."""
        weakref.finalize(self, os.close, file)
        self._file = file
        self.path = Path(f"/proc/{os.getpid()}/fd/{file}")
        self._index_offset = int.from_bytes(os.pread(file, 8, 0), "little")
        self.capacity = self._index_offset - _ALIGNMENT
        mapping = mmap.mmap(file, self._index_offset, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._memory = PinnedMemory(torch.frombuffer(mapping, dtype=torch.uint8), device)

    @classmethod
    def create(cls, capacity: int, device: torch.device) -> Self:
        file = os.memfd_create("rlctl-weights")
        index_offset = -(-(_ALIGNMENT + capacity) // mmap.PAGESIZE) * mmap.PAGESIZE
        os.ftruncate(file, index_offset)
        os.pwrite(file, index_offset.to_bytes(8, "little"), 0)
        return cls(file, device)

    @classmethod
    def open(cls, path: Path, device: torch.device) -> Self:
        return cls(os.open(path, os.O_RDWR), device)  # CUDA locks only pages that can be written

    def is_at(self, path: Path) -> bool:
        """Tell whether a path still names this buffer. Process ids and file descriptors are both reused."""
        return os.path.samestat(os.fstat(self._file), path.stat())

    @torch.no_grad()
    def write(self, tensors: Mapping[str, Tensor]) -> None:
        index, offset = {}, _ALIGNMENT
        for name, tensor in tensors.items():
            index[name] = offset, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)
            self._memory.copy(rlctl_weights.view(self._memory.bytes, *index[name]), tensor)
            offset += aligned_bytes(tensor)
            note_progress()
        with open(self._file, "wb", closefd=False) as file:
            file.seek(self._index_offset)
            file.write(json.dumps(index).encode() + b"\n")
        self._memory.wait_for_copies()

    @torch.no_grad()
    def read_into(self, targets: Mapping[str, Tensor]) -> None:
        """Copy each of the buffer's tensors to the target of the same name, or the rows that it has."""
        with open(self._file, "rb", closefd=False) as file:
            index = rlctl_weights.read_index(file)
        for name, entry in index.items():
            shard, full = local_shard(targets[name]), rlctl_weights.view(self._memory.bytes, *entry)
            if shard.rows.numel():
                self._memory.copy(shard.rows, shard.rows_of(full))
            note_progress()
        self._memory.wait_for_copies()
