"""The tensors in a model's files, where the blocks and scales of an MXFP4 weight count as that one weight."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rlctl.engine.models import files, mxfp4, quantization


class StoredTensors:
    def __init__(self, folder: Path) -> None:
        """Read the files' headers."""
        self._folder = folder
        stored = files.stored_shapes(folder)
        self._quantised = mxfp4.weight_shapes(stored) if quantization.is_mxfp4(folder) else {}
        parts = {name + suffix for name in self._quantised for suffix in (mxfp4.BLOCKS, mxfp4.SCALES)}
        self.shapes = {name: shape for name, shape in stored.items() if name not in parts} | self._quantised

    @cached_property
    def _stored_paths(self) -> dict[str, Path]:
        return files.tensor_files(self._folder)

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The file of each tensor. A quantised weight has the file of its blocks."""
        return {
            name: self._stored_paths[name + mxfp4.BLOCKS if name in self._quantised else name]
            for name in self.shapes
        }

    def dtypes(self) -> dict[str, torch.dtype]:
        with self.reader() as read:  # this maps the tensors, and reads none
            return {
                name: torch.bfloat16 if name in self._quantised else read(name).dtype for name in self.shapes
            }

    @contextlib.contextmanager
    def reader(self) -> Iterator[Callable[[str], Tensor]]:
        """Yield a function that memory-maps a tensor by name, or dequantises it."""
        with files.tensor_reader(self._stored_paths) as read_stored:

            def read(name: str) -> Tensor:
                if name in self._quantised:
                    blocks, scales = read_stored(name + mxfp4.BLOCKS), read_stored(name + mxfp4.SCALES)
                    return mxfp4.dequantise(blocks, scales)
                tensor: Tensor = read_stored(name)
                return tensor

            yield read
