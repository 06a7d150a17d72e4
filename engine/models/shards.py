"""Checkpoint shards in safetensors files. A shard is a run of rows, whose place is in its file's metadata.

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
_FIRST_ROWS = "first_rows"
"""The metadata with each tensor's first row. In a file without it, the rows follow the previous rank's."""


class Shard(NamedTuple):
    """This rank's rows of a tensor, on any device."""

    rows: Tensor
    first_row: int
    shape: torch.Size
    """The shape of the full tensor."""
    splits: tuple[int, ...] = ()
    """Into how many parts the rows were split, in turn: by expert parallelism if at all, and then by FSDP."""
    replica: int = 0
    replicas: int = 1
    """With hybrid sharding, the number of ranks that hold these same rows."""

    def to_save(self) -> "Shard":
        """Return the rows that this rank writes. The replicas each write a part of their shard."""
        if self.replicas == 1:
            return self
        start, end = (len(self.rows) * (self.replica + step) // self.replicas for step in (0, 1))
        return Shard(self.rows[start:end], self.first_row + start, self.shape)

    def rows_of(self, full: Tensor) -> Tensor:
        return full[self.first_row : self.first_row + len(self.rows)] if self.splits else full


@torch.no_grad()
def local_shard(tensor: Any) -> Shard:
    """Return this rank's shard of a tensor.

    A DTensor's rows are split as `torch.chunk` splits them, by the last dimension of its mesh first.
    """
    if isinstance(tensor, Shard):
        return tensor
    if not hasattr(tensor, "to_local"):
        return Shard(tensor.detach(), 0, tensor.shape)
    shard, length, mesh = Shard(tensor.to_local().detach(), 0, tensor.shape), len(tensor), tensor.device_mesh
    for placement, ranks, rank in reversed(
        list(zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True))
    ):
        if placement.is_replicate():
            shard = shard._replace(replica=rank, replicas=ranks)
        elif ranks > 1:
            length = -(-length // ranks)
            shard = shard._replace(first_row=shard.first_row + length * rank, splits=(*shard.splits, ranks))
    return shard


def held_rows(parameter: Any) -> tuple[Tensor, slice]:
    """Return this rank's rows of a parameter in a forward pass, differentiably, and their place."""
    if not hasattr(parameter, "to_local"):
        return parameter, slice(None)
    shard = local_shard(parameter)
    return parameter.to_local(), slice(shard.first_row, shard.first_row + len(shard.rows))


def put(target: Tensor | Shard, full: Tensor) -> None:
    """Copy this rank's rows of `full` into `target`. No other row is read."""
    shard = local_shard(target)
    if shard.rows.numel():
        shard.rows.copy_(shard.rows_of(full).to(shard.rows.device))
    note_progress()


def all_gather(
    tensor: Tensor | Shard, device: torch.device, dtype: torch.dtype, group: dist.ProcessGroup | None
) -> Tensor:
    """Return the full tensor. If it is sharded, all ranks of the `group` that holds it must call together."""
    shard = local_shard(tensor)
    rows = shard.rows.to(device).to(dtype)
    note_progress()
    if not shard.splits:
        return rows
    outer, inner = (1, *shard.splits)[-2:]
    length = shard.shape[0] // outer
    full = rows.new_empty(outer, inner, -(-length // inner), *shard.shape[1:])
    padded = torch.zeros_like(full[0, 0])
    padded[: len(rows)] = rows
    # Consecutive ranks hold different experts, so the outer index changes fastest.
    dist.all_gather([full[rank % outer, rank // outer] for rank in range(outer * inner)], padded, group)
    return full.flatten(1, 2)[:, :length].flatten(0, 1)


def local_rows(tensors: Mapping[str, Tensor | Shard]) -> dict[str, Tensor]:
    return {name: local_shard(tensor).rows for name, tensor in tensors.items()}


def write(path: Path, tensors: dict[str, Tensor], first_rows: Mapping[str, int] | None = None) -> Digest:
    """Write a safetensors file, and empty `tensors` on the way.

    The library's writer gives no checksum, and hides the errno of a full disk.
    """
    index: dict[str, Any] = {}
    size = 0
    for name, tensor in tensors.items():
        dtype = {torch.float32: "F32", torch.bfloat16: "BF16"}[tensor.dtype]
        index[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [size, size + tensor.nbytes]}
        size += tensor.nbytes
    metadata = {"__metadata__": {_FIRST_ROWS: json.dumps(first_rows)}} if first_rows else {}
    header = json.dumps(metadata | index).encode()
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
    first_rows = [json.loads((file.metadata() or {}).get(_FIRST_ROWS, "{}")) for file in files]
    for name, target in targets.items():
        note_progress()
        rows, first_row, shape, *_ = local_shard(target)
        if not rows.dim():
            rows.copy_(files[0].get_tensor(name))
            continue
        total = 0
        for file, starts in zip(files, first_rows, strict=True):
            stored, start = file.get_slice(name), starts.get(name, total)
            end = start + stored.get_shape()[0]
            low, high = max(start, first_row), min(end, first_row + len(rows))
            if low < high:
                rows[low - first_row : high - first_row].copy_(stored[low - start : high - start])
            total += end - start
        if total != shape[0]:
            raise ValueError(f"{name} has {total} rows in {folder}, and {shape[0]} in the model")
