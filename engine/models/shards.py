"""Checkpoint shards in safetensors files. A shard is a run of rows, and shards are in the order of the ranks.

Writing needs no collective, so it can go on in a thread while the ranks train, and a peer's death cannot
block it. Any number of ranks can read what another number wrote.
"""

import json
import os
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from rlctl.run.checkpoints import Digest
from rlctl.system.liveness import note_progress

_SYNC_BYTES = 2**30


class Shard(NamedTuple):
    """This rank's rows of a tensor, on any device."""

    rows: Tensor
    first_row: int
    shape: torch.Size
    """The shape of the full tensor."""
    ranks: int

    def rows_of(self, full: Tensor) -> Tensor:
        return full[self.first_row : self.first_row + len(self.rows)] if self.ranks > 1 else full


@torch.no_grad()
def local_shard(tensor: Any) -> Shard:
    """Return this rank's shard of a tensor. FSDP2 splits a DTensor as `torch.chunk` does."""
    if isinstance(tensor, Shard):
        return tensor
    if not hasattr(tensor, "to_local"):
        return Shard(tensor.detach(), 0, tensor.shape, 1)
    ranks, rank = tensor.device_mesh.size(), tensor.device_mesh.get_local_rank()
    return Shard(tensor.to_local().detach(), -(-len(tensor) // ranks) * rank, tensor.shape, ranks)


def put(target: Tensor | Shard, full: Tensor) -> None:
    """Copy this rank's rows of `full` into `target`. No other row is read."""
    shard = local_shard(target)
    if shard.rows.numel():
        shard.rows.copy_(shard.rows_of(full).to(shard.rows.device))
    note_progress()


def all_gather(tensor: Tensor | Shard, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the full tensor. If it is sharded, all ranks must call this together."""
    shard = local_shard(tensor)
    rows = shard.rows.to(device).to(dtype)
    note_progress()
    if shard.ranks == 1:
        return rows
    full = rows.new_empty(shard.ranks, -(-shard.shape[0] // shard.ranks), *shard.shape[1:])
    padded = torch.zeros_like(full[0])
    padded[: len(rows)] = rows
    dist.all_gather(list(full), padded)
    return full.flatten(0, 1)[: shard.shape[0]]


def local_rows(tensors: Mapping[str, Tensor | Shard]) -> dict[str, Tensor]:
    return {name: local_shard(tensor).rows for name, tensor in tensors.items()}


def write(path: Path, tensors: dict[str, Tensor]) -> Digest:
    """Write a safetensors file, and empty `tensors` on the way.

    The library's writer gives no checksum, and hides the errno of a full disk.
    """
    index = {}
    size = 0
    for name, tensor in tensors.items():
        dtype = {torch.float32: "F32", torch.bfloat16: "BF16"}[tensor.dtype]
        index[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [size, size + tensor.nbytes]}
        size += tensor.nbytes
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    header = struct.pack("<Q", len(header)) + header
    crc = zlib.crc32(header)
    with path.open("wb") as file:
        file.write(header)
        unsynced = 0
        for name in index:
            data = tensors.pop(name).reshape(-1).view(torch.uint8).numpy().data
            crc = zlib.crc32(data, crc)
            unsynced += file.write(data)
            if unsynced >= _SYNC_BYTES:  # one long fsync at the end would look like a hang
                os.fsync(file.fileno())
                unsynced = 0
            note_progress()
        file.flush()
        os.fsync(file.fileno())
    return Digest(len(header) + size, crc)


@torch.no_grad()
def read(folder: Path, kind: str, targets: Mapping[str, Tensor | Shard]) -> None:
    """Fill tensors, sharded or not, in place from the files of one kind in a checkpoint."""
    ranks = len(list(folder.glob(f"{kind}-*.safetensors")))
    files: list[Any] = [
        safe_open(folder / f"{kind}-{rank}.safetensors", "pt") for rank in range(max(ranks, 1))
    ]
    for name, target in targets.items():
        note_progress()
        rows, first_row, shape, _ = local_shard(target)
        if not rows.dim():
            rows.copy_(files[0].get_tensor(name))
            continue
        start = 0
        for stored in (file.get_slice(name) for file in files):
            end = start + stored.get_shape()[0]
            low, high = max(start, first_row), min(end, first_row + len(rows))
            if low < high:
                rows[low - first_row : high - first_row].copy_(stored[low - start : high - start])
            start = end
        if start != shape[0]:
            raise ValueError(f"{name} has {start} rows in {folder}, and {shape[0]} in the model")
