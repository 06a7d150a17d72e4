"""A rank's share of the tensors, in safetensors files. Shares are runs of rows, in the order of the ranks.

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


class Share(NamedTuple):
    """This rank's rows of a tensor, wherever they are kept."""

    rows: Tensor
    first: int
    shape: torch.Size
    """Of the whole."""
    ranks: int


@torch.no_grad()
def share(tensor: Any) -> Share:
    """Of a tensor that is whole, or that FSDP2 has split as `torch.chunk` does."""
    if isinstance(tensor, Share):
        return tensor
    if not hasattr(tensor, "to_local"):
        return Share(tensor.detach(), 0, tensor.shape, 1)
    ranks, rank = tensor.device_mesh.size(), tensor.device_mesh.get_local_rank()
    return Share(tensor.to_local().detach(), -(-len(tensor) // ranks) * rank, tensor.shape, ranks)


def put(target: Tensor | Share, whole: Tensor) -> None:
    """Only this rank's rows of `whole` are read."""
    own = share(target)
    rows = whole[own.first : own.first + len(own.rows)] if own.ranks > 1 else whole
    if own.rows.numel():
        own.rows.copy_(rows.to(own.rows.device))
    note_progress()


def gather(tensor: Tensor | Share, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The whole of it. If it is sharded, all ranks must ask together."""
    own = share(tensor)
    rows = own.rows.to(device).to(dtype)
    note_progress()
    if own.ranks == 1:
        return rows
    whole = rows.new_empty(own.ranks, -(-own.shape[0] // own.ranks), *own.shape[1:])
    padded = torch.zeros_like(whole[0])
    padded[: len(rows)] = rows
    dist.all_gather(list(whole), padded)
    return whole.flatten(0, 1)[: own.shape[0]]


def own_parts(tensors: Mapping[str, Tensor | Share]) -> dict[str, Tensor]:
    return {name: share(tensor).rows for name, tensor in tensors.items()}


def write(path: Path, tensors: dict[str, Tensor]) -> Digest:
    """Empties `tensors` as it goes. The library's writer gives no checksum, and hides a full disk's errno."""
    index, size = {}, 0
    for name, tensor in tensors.items():
        dtype = {torch.float32: "F32", torch.bfloat16: "BF16"}[tensor.dtype]
        index[name] = {
            "dtype": dtype,
            "shape": tensor.shape,
            "data_offsets": [size, size := size + tensor.nbytes],
        }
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
            if unsynced >= _SYNC_BYTES:  # or the last sync, which shows no progress, could take all the time
                os.fsync(file.fileno())
                unsynced = 0
            note_progress()
        file.flush()
        os.fsync(file.fileno())
    return Digest(len(header) + size, crc)


@torch.no_grad()
def read(folder: Path, kind: str, targets: Mapping[str, Tensor | Share]) -> None:
    """Fill tensors, whole or sharded, in place."""
    ranks = len(list(folder.glob(f"{kind}-*.safetensors")))
    files: list[Any] = [
        safe_open(folder / f"{kind}-{rank}.safetensors", "pt") for rank in range(max(ranks, 1))
    ]
    for name, target in targets.items():
        note_progress()
        own, first, shape, _ = share(target)
        if not own.dim():
            own.copy_(files[0].get_tensor(name))
            continue
        start = 0
        for stored in (file.get_slice(name) for file in files):
            end = start + stored.get_shape()[0]
            if (low := max(start, first)) < (high := min(end, first + len(own))):
                own[low - first : high - first].copy_(stored[low - start : high - start])
            start = end
        if start != shape[0]:
            raise ValueError(f"{name} has {start} rows in {folder}, and {shape[0]} in the model")
