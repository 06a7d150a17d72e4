"""Reads a bucket of weights within a server's own processes, since its routes take none from a file.

The first 8 bytes of a bucket give the offset of its index, which follows the tensors. The index is a line of
JSON with each tensor's offset, dtype and shape.
"""

import json
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

# SGLang fuses these two projections of latent attention, and silently drops either if it comes alone.
_Q_PROJ, _KV_PROJ = ".q_a_proj.", ".kv_a_proj_with_mqa."
_held_back: dict[str, Tensor] = {}


def read_index(file: BinaryIO) -> dict[str, list[Any]]:
    file.seek(0)
    file.seek(int.from_bytes(file.read(8), "little"))
    return dict(json.loads(file.readline()))


def view(memory: Tensor, offset: int, dtype_name: str, shape: list[int]) -> Tensor:
    """Return the tensor that an entry of the index describes, as a view of the bucket's bytes."""
    dtype = getattr(torch, dtype_name)
    return memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _views(path: str) -> Iterator[tuple[str, Tensor]]:
    """Yield views of a bucket's tensors, which a later bucket overwrites."""
    with Path(path).open("rb") as file:
        index = read_index(file)
        # The mapping is private, so a loader that changes a tensor in place affects no other process.
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    for name, entry in index.items():
        yield name, view(memory, *entry)


def load(model: Any, path: str) -> None:
    """vLLM gets copies, since it keeps a layer's tensors until the rest of the layer has arrived."""
    model.load_weights((name, tensor.clone()) for name, tensor in _views(path))


def load_into_sglang(model: Any, _: object) -> None:
    """SGLang passes a loader nothing but tensors, so a link names the bucket."""
    tensors = _held_back | dict(_views(os.environ["RLCTL_BUCKET"]))
    _held_back.clear()
    for name in [name for name in tensors if name.replace(_Q_PROJ, _KV_PROJ) not in tensors]:
        _held_back[name] = tensors.pop(name).clone()
    model.load_weights(iter(tensors.items()))
