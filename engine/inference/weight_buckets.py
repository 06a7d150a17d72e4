"""Weights on their way from the trainers to the samplers, in safetensors files of a bounded size.

Each node has both kinds of worker, so a bucket need not leave its node. It is a file in memory with no name,
which other processes open through /proc: it needs no room in /dev/shm, and cannot outlive its writer.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from rlctl.engine.models import shards
from rlctl.system.liveness import note_progress


class Bucket(NamedTuple):
    path: Path | None
    """None from a rank that only helped to gather it. One in memory lasts until the next is packed."""
    names: list[str]


class Outbox:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self._held = most_bytes, list[int]()

    def begin(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        self._weights, self._count = weights, 0
        self._next = next(weights, None)

    def pack(self, folder: Path | None, *, writes: bool) -> Bucket | None:
        """The next bucket: into a folder, or else into memory."""
        while self._held:
            os.close(self._held.pop())
        names, tensors, size = list[str](), dict[str, Tensor](), 0
        while self._next and (not names or size + self._next[1].nbytes <= self.most_bytes):
            name, tensor = self._next
            names, size = [*names, name], size + tensor.nbytes
            tensors |= {name: tensor.cpu().contiguous()} if writes else {}
            self._next = next(self._weights, None)
        if not names or not writes:
            return Bucket(None, names) if names else None
        self._count += 1
        if folder:
            path = folder / f"model-{self._count:05}.safetensors"
        else:
            self._held.append(os.memfd_create("rlctl-weights"))
            path = Path(f"/proc/{os.getpid()}/fd/{self._held[0]}")
        shards.write(path, tensors)
        return Bucket(path, names)


@torch.no_grad()
def unpack(bucket: Bucket, parameters: Mapping[str, Tensor]) -> None:
    with safe_open(str(bucket.path), "pt") as file:
        for name in bucket.names:
            parameters[name].copy_(file.get_tensor(name))
            note_progress()
