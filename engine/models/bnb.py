"""Weights in bitsandbytes' formats: quantising them, dequantising them, and reading them from files."""

import json
import math
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

_BLOCK_SIZE = 64  # transformers gives no choice
_STATE_4BIT = ".quant_state.bitsandbytes__"
_MAX_BLOCK_SIZE = 4096

Read = Callable[[str], Tensor]


def _functional() -> Any:
    import bitsandbytes.functional

    return bitsandbytes.functional


class QuantisedWeight(NamedTuple):
    """The weight of a linear layer."""

    scheme: str
    """`nf4`, `fp4` or `int8`."""
    codes: Tensor
    absmax: Tensor
    """The largest magnitude in each block, in float32. For `int8`, each block has its row's."""
    shape: torch.Size
    dtype: torch.dtype
    """The dtype of the weight that was quantised."""
    block_size: int = _BLOCK_SIZE

    def to(self, device: torch.device) -> Self:
        """Copy the weight, so that it no longer depends on a memory-mapped file."""
        codes, absmax = (tensor.to(device, copy=True) for tensor in (self.codes, self.absmax))
        return self._replace(codes=codes, absmax=absmax)

    def dequantise(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.dequantise_into(self.codes.new_empty(self.shape, dtype=dtype or self.dtype))

    def dequantise_into(self, out: Tensor) -> Tensor:
        if self.scheme == "int8":
            return self._dequantise_int8(out)
        library = _functional()
        state = library.QuantState(
            self.absmax, self.shape, blocksize=self.block_size, quant_type=self.scheme, dtype=out.dtype
        )
        if not out.is_cuda:  # only the CUDA kernel takes `out`
            return out.copy_(library.dequantize_4bit(self.codes, state))
        library.dequantize_4bit(self.codes, state, out=out)
        return out

    def _dequantise_int8(self, out: Tensor) -> Tensor:
        """The library's function for rows writes the matrix twice in float32, so a GPU takes it in blocks."""
        library = _functional()
        if not out.is_cuda or self.block_size % _BLOCK_SIZE:
            blocks = library.int8_vectorwise_dequant(self.codes.view(-1, self.block_size), self.absmax)
            return out.copy_(blocks.view(self.shape))
        values = _int8_values(out.device)
        state = library.QuantState(self.absmax, code=values, blocksize=self.block_size, dtype=out.dtype)
        library.dequantize_blockwise(self.codes.view(torch.uint8), state, out=out)
        return out


@cache
def _int8_values(device: torch.device) -> Tensor:
    """Return the value that each byte stands for, as a fraction of its block's largest magnitude."""
    return torch.arange(256, dtype=torch.uint8, device=device).view(torch.int8) / 127


def _int8_weight(codes: Tensor, row_absmax: Tensor, dtype: torch.dtype) -> QuantisedWeight:
    width = codes.shape[1]
    block_size = width if width % _BLOCK_SIZE else math.gcd(width, _MAX_BLOCK_SIZE)
    absmax = row_absmax.float().repeat_interleave(width // block_size)
    return QuantisedWeight("int8", codes, absmax, codes.shape, dtype, block_size)


def quantise(weight: Tensor, scheme: str) -> QuantisedWeight:
    """Quantise a weight on its device, as transformers does, without double quantisation."""
    library, weight = _functional(), weight.contiguous()
    if scheme == "int8":
        codes, row_absmax, _ = library.int8_vectorwise_quant(weight.half())
        return _int8_weight(codes, row_absmax, weight.dtype)
    codes, state = library.quantize_4bit(weight, blocksize=_BLOCK_SIZE, quant_type=scheme)
    return QuantisedWeight(scheme, codes, state.absmax, weight.shape, weight.dtype)


def stored_parts(names: Collection[str]) -> dict[str, list[str]]:
    """Find the quantised weights among a model's tensors. Return the other tensors that belong to each.

    The first of those is the JSON state of a 4-bit weight, or the scales of an 8-bit weight.
    """
    parts = {}
    for name in names:
        if _STATE_4BIT in name:
            weight = name.partition(_STATE_4BIT)[0]
            suffixes = [".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"]
        elif name.endswith(".SCB"):
            weight, suffixes = name.removesuffix("SCB") + "weight", ["_format"]
        else:
            continue
        parts[weight] = [name, *(weight + suffix for suffix in suffixes if weight + suffix in names)]
    return parts


def stored_form(name: str, parts: list[str], read: Read) -> tuple[list[int], torch.dtype]:
    """Return the shape and the dtype that a stored weight has once it is dequantised.

    The library's kernels check no size, so parts that do not fit together raise `ValueError` here.
    """
    codes = read(name)
    if _STATE_4BIT in parts[0]:
        state = json.loads(bytes(read(parts[0]).tolist()))
        shape, dtype, count = state["shape"], getattr(torch, state["dtype"]), math.prod(state["shape"])
        sizes = codes.nbytes, read(f"{name}.absmax").numel()
        expected = math.ceil(count / 2), math.ceil(count / state["blocksize"])
    else:
        shape, dtype = list(codes.shape), torch.float32
        sizes, expected = (codes.nbytes, read(parts[0]).numel()), (codes.numel(), len(codes))
    if sizes != expected:
        raise ValueError(f"the codes and scales of {name} do not fit its shape, {shape}")
    return shape, dtype


def read_stored(name: str, parts: list[str], read: Read) -> QuantisedWeight:
    """Read a weight without changing a value. Double quantisation is undone, which saves work in each use."""
    codes = read(name)
    if _STATE_4BIT not in parts[0]:
        return _int8_weight(codes, read(parts[0]), torch.float32)
    library = _functional()
    state = library.QuantState.from_dict({part: read(part) for part in parts}, codes.device)
    absmax = state.absmax
    if state.nested:
        absmax = library.dequantize_blockwise(absmax, state.state2) + state.offset
    return QuantisedWeight(
        state.quant_type, codes.view(torch.uint8), absmax.float(), state.shape, state.dtype, state.blocksize
    )
