"""A matmul for the few rows of a decode step, on Hopper.

Without split-K, cuBLASLt takes up to ten times as long for 16 rows as for 256. This kernel also sums each
output in one pass, 16 terms to an MMA instruction, and so has cuBLASLt's bits whatever the tile.
`matmul.is_batch_invariant` checks that for each of a model's sizes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rlctl.engine.kernels.triton_target import (
    DependentLaunch,
    is_hopper,
    multiprocessors,
    wait_for_previous_kernel,
)

_MAX_ROWS = 512


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int = 4


TILES = (Tile(64, 32, 128, 8), Tile(64, 64, 128, 6), Tile(64, 128, 64, 8))
# A multiprocessor runs three such programs, and so even a narrow matrix is read by many multiprocessors.
SMALL_TILE = Tile(16, 16, 256, 4, warps=1)


@DependentLaunch
@triton.jit(do_not_specialize=["rows"])
def _matmul_kernel(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, depth: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    first_row, first_column = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, depth, BLOCK_K):
        total = tl.dot(x.load([first_row, start]), weight.load([first_column, start]).T, total)
    row, column = first_row + tl.arange(0, BLOCK_M)[:, None], first_column + tl.arange(0, BLOCK_N)[None, :]
    if bias is not None:
        total += tl.load(bias + column, column < columns, 0.0).to(tl.float32)
    tl.store(out + row * columns + column, total.to(out.dtype.element_ty), (row < rows) & (column < columns))


def _suits_tma(matrix: Tensor) -> bool:
    """The tensor memory accelerator needs rows that are aligned to 16 bytes."""
    return matrix.is_contiguous() and matrix.data_ptr() % 16 == 0 and matrix.shape[1] % 8 == 0


def choose_tile(rows: Tensor, weight: Tensor) -> Tile | None:
    """Return the smallest tile with which all programs run at once. With no such tile, cuBLASLt is faster."""
    if len(rows) > _MAX_ROWS or rows.dtype != torch.bfloat16 or not is_hopper():
        return None
    if not (_suits_tma(rows) and _suits_tma(weight)) or len(weight) % 8:
        return None
    column_tiles = multiprocessors() // triton.cdiv(len(rows), TILES[0].rows)
    tile = next((tile for tile in TILES if len(weight) <= column_tiles * tile.columns), None)
    return SMALL_TILE if tile and len(rows) <= SMALL_TILE.rows else tile


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile) -> Tensor:
    out = rows.new_empty(len(rows), len(weight))
    _matmul_kernel[triton.cdiv(len(rows), tile.rows), triton.cdiv(len(weight), tile.columns)](
        TensorDescriptor.from_tensor(rows, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]),
        bias, out, len(rows), *weight.shape, tile.rows, tile.columns, tile.depth,
        num_stages=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return out
