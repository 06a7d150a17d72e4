"""Loads consecutive rows from any address with Hopper's tensor memory accelerator (TMA).

A multiprocessor's own loads reach 40 GB/s, at which all of an H200's together barely keep up with its memory.
On an older GPU, Triton turns these loads into ordinary ones.

A descriptor has a fixed base, but the KV cache moves while the CUDA graphs stay. So this descriptor spans the
whole address space: its first two dimensions add a distance to the base, with 64-bit wraparound. The third
has a tile's rows. To read fewer rows, a load starts that dimension late, and the TMA fills the rows that fall
beyond its end with zeros.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_FAR_BITS, _NEAR_BITS = tl.constexpr(34), tl.constexpr(4)
_STEPS = tl.constexpr(2**30)


def describe_memory(base: Tensor, rows: int) -> TensorDescriptor:
    """Return a descriptor for tiles of rows that have the dtype and the width of the rows of `base`."""
    width, steps = base.shape[-1], _STEPS.value
    far, near = (2**bits.value // base.itemsize for bits in (_FAR_BITS, _NEAR_BITS))
    return TensorDescriptor(base, [steps, steps, rows, width], [far, near, width, 1], [1, 1, rows, width])


@triton.jit
def distance(base: tl.tensor, address: tl.tensor) -> Any:
    """Return the bytes from a descriptor's base to an address, which must be a multiple of 16."""
    return address - base.to(tl.int64)


@triton.jit
def load_rows(memory: tl.tensor_descriptor, origin: tl.tensor, first_row: tl.tensor, count: tl.tensor) -> Any:
    """Load a tile of the rows at the `distance` `origin`. Those after the first `count` are zeros."""
    ROWS: tl.constexpr = memory.block_shape[2]
    WIDTH: tl.constexpr = memory.block_shape[3]
    skipped = ROWS - tl.minimum(tl.maximum(count, 0), ROWS)
    offset = origin + (first_row - skipped) * (WIDTH * memory.dtype.primitive_bitwidth // 8)
    far, near = (offset >> _FAR_BITS) & (_STEPS - 1), (offset >> _NEAR_BITS) & (_STEPS - 1)
    return memory.load([far.to(tl.int32), near.to(tl.int32), skipped, 0]).reshape(ROWS, WIDTH)
