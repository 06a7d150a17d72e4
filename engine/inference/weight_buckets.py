"""Weights on their way from the trainers to the rollout workers, in safetensors files of a bounded size.

Each node has both kinds of worker, so a bucket need not leave its node. It is a memfd, which other processes
open through /proc: it needs no space in /dev/shm, and cannot outlive its writer.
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
    """None from a rank that only helped to gather the weights. A memfd lasts until the next is packed."""
    names: list[str]


class BucketWriter:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._memfd: int | None = None

    def begin(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        self._weights = weights
        self._count = 0
        self._next = next(weights, None)

    def pack(self, folder: Path | None, *, writes: bool) -> Bucket | None:
        """Write the next bucket into a folder, or else into memory. Returns None after the last bucket."""
        if self._memfd is not None:
            os.close(self._memfd)
            self._memfd = None
        names: list[str] = []
        tensors: dict[str, Tensor] = {}
        size = 0
        while self._next and (not names or size + self._next[1].nbytes <= self.max_bytes):
            name, tensor = self._next
            names.append(name)
            size += tensor.nbytes
            if writes:
                tensors[name] = tensor.cpu().contiguous()
            self._next = next(self._weights, None)
        if not names or not writes:
            return Bucket(None, names) if names else None
        self._count += 1
        if folder:
            path = folder / f"model-{self._count:05}.safetensors"
        else:
            self._memfd = os.memfd_create("rlctl-weights")
            path = Path(f"/proc/{os.getpid()}/fd/{self._memfd}")
        shards.write(path, tensors)
        return Bucket(path, names)


@torch.no_grad()
def unpack(bucket: Bucket, parameters: Mapping[str, Tensor]) -> None:
    with safe_open(str(bucket.path), "pt") as file:
        for name in bucket.names:
            parameters[name].copy_(file.get_tensor(name))
            note_progress()
