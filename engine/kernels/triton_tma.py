"""Loads consecutive rows from any address, with the tensor memory accelerator (TMA) if the GPU has one.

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

from rlctl.engine.kernels.triton_target import as_pointer, is_hopper_or_later

_FAR_BITS, _NEAR_BITS = tl.constexpr(34), tl.constexpr(4)
_STEPS = tl.constexpr(2**30)


def describe_memory(base: Tensor, rows: int) -> TensorDescriptor | None:
    """Return a descriptor for tiles of rows that are like those of `base`, or None if there is no TMA."""
    if not is_hopper_or_later():
        return None
    width, steps = base.shape[-1], _STEPS.value
    far, near = (2**bits.value // base.itemsize for bits in (_FAR_BITS, _NEAR_BITS))
    return TensorDescriptor(base, [steps, steps, rows, width], [far, near, width, 1], [1, 1, rows, width])


@triton.jit
def load_rows(
    memory: tl.tensor_descriptor, base: tl.tensor, address: tl.tensor, count: tl.tensor, ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Any:  # fmt: skip
    """Load the tile at an address that is a multiple of 16. Rows after the first `count` are zeros."""
    DTYPE: tl.constexpr = base.dtype.element_ty
    if memory is None:
        row = tl.arange(0, ROWS)[:, None]
        tile = tl.load(as_pointer(address, DTYPE) + row * WIDTH + tl.arange(0, WIDTH), row < count, 0.0)
    else:
        skipped = ROWS - tl.minimum(tl.maximum(count, 0), ROWS)
        distance = address - base.to(tl.int64) - skipped * (WIDTH * DTYPE.primitive_bitwidth // 8)
        far, near = (distance >> _FAR_BITS) & (_STEPS - 1), (distance >> _NEAR_BITS) & (_STEPS - 1)
        tile = memory.load([far.to(tl.int32), near.to(tl.int32), skipped, 0]).reshape(ROWS, WIDTH)
    return tile
