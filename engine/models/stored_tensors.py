"""The tensors in a model's files, where a quantised weight's codes and scales count as that one weight."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rlctl.engine.models import bnb, files, mxfp4, quantization
from rlctl.errors import BadInput, describe


class StoredTensors:
    def __init__(self, folder: Path) -> None:
        """Read the files' headers."""
        self._folder = folder
        stored = files.stored_shapes(folder)
        self._mxfp4 = mxfp4.weight_shapes(stored) if quantization.is_mxfp4(folder) else {}
        self.bnb_parts = bnb.stored_parts(stored) if quantization.stored_scheme(folder) else {}
        """For each weight in a format of bitsandbytes, the other tensors that belong to it."""
        forms = self._bnb_forms() if self.bnb_parts else {}
        parts = {name + suffix for name in self._mxfp4 for suffix in (mxfp4.BLOCKS, mxfp4.SCALES)}
        parts = parts.union(*self.bnb_parts.values())
        self.shapes = {name: shape for name, shape in stored.items() if name not in parts} | self._mxfp4
        self.shapes |= {name: shape for name, (shape, _) in forms.items()}
        self._dequantised_dtypes = dict.fromkeys(self._mxfp4, torch.bfloat16)
        self._dequantised_dtypes |= {name: dtype for name, (_, dtype) in forms.items()}

    def _bnb_forms(self) -> dict[str, tuple[list[int], torch.dtype]]:
        try:
            with files.tensor_reader(self._stored_paths) as read:
                return {name: bnb.stored_form(name, parts, read) for name, parts in self.bnb_parts.items()}
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"the quantised weights in {self._folder} are damaged ({describe(error):.200})"
            raise BadInput("model.path", cause, "Copy or download them again.") from None

    @cached_property
    def _stored_paths(self) -> dict[str, Path]:
        return files.tensor_files(self._folder)

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The file of each tensor. An MXFP4 weight has the file of its blocks."""
        return {
            name: self._stored_paths[name + mxfp4.BLOCKS if name in self._mxfp4 else name]
            for name in self.shapes
        }

    def dtypes(self) -> dict[str, torch.dtype]:
        with self.reader() as read:  # this maps the tensors, and reads none
            return {name: self._dequantised_dtypes.get(name) or read(name).dtype for name in self.shapes}

    def read_quantised(self, name: str) -> bnb.QuantisedWeight:
        with files.tensor_reader(self._stored_paths) as read:
            return bnb.read_stored(name, self.bnb_parts[name], read)

    @contextlib.contextmanager
    def reader(self) -> Iterator[Callable[[str], Tensor]]:
        """Yield a function that memory-maps a tensor by name, or dequantises it."""
        with files.tensor_reader(self._stored_paths) as read_stored:

            def read(name: str) -> Tensor:
                if name in self._mxfp4:
                    blocks, scales = read_stored(name + mxfp4.BLOCKS), read_stored(name + mxfp4.SCALES)
                    return mxfp4.dequantise(blocks, scales)
                if name in self.bnb_parts:
                    return self.read_quantised(name).dequantise()
                tensor: Tensor = read_stored(name)
                return tensor

            yield read
