"""Grouped matmuls in Triton. One program computes a whole sum in order, so no result depends on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.moe.triton_groups import TILE_ROWS, Groups
from rlctl.engine.kernels.triton_target import DependentLaunch, FitsSharedMemory, wait_for_previous_kernel

_NARROW = 64  # up to this many columns, as with LoRA's factors, a matmul is bound by reading its rows
CONFIGS = {
    "decode": {"BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 4},
    "train": {"BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4},
    "narrow": {"BLOCK_K": 64, "num_warps": 4, "num_stages": 4},
    "outer": {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4},
    "narrow_outer": {"BLOCK_M": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 4},
}


def _config(columns: int, wide: str, narrow: str) -> dict[str, int]:
    if columns > _NARROW:
        return CONFIGS[wide]
    return CONFIGS[narrow] | {"BLOCK_N": max(16, triton.next_power_of_2(columns))}


@triton.jit
def _select(index: tl.tensor, row: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if index is not None:
        row = tl.load(index + row, valid, 0)
    return row.to(tl.int64)


@triton.jit
def _accumulate(
    total: tl.tensor, rows: tl.tensor, valid_rows: tl.tensor, columns: tl.tensor, valid_columns: tl.tensor,
    STRIDE_K: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add a matmul to `total`. `rows` and `columns` point to the first element of each operand's vectors."""
    k = tl.arange(0, BLOCK_K)
    left, right = rows[:, None] + k[None, :], columns[None, :] + k[:, None] * STRIDE_K
    for start in range(0, K, BLOCK_K):
        left_mask, right_mask = valid_rows[:, None], valid_columns[None, :]
        if K % BLOCK_K != 0:
            left_mask &= k[None, :] < K - start
            right_mask &= k[:, None] < K - start
        left_tile = tl.load(left + start, left_mask, 0.0)
        total = tl.dot(left_tile, tl.load(right + start * STRIDE_K, right_mask, 0.0), total)
    return total


@FitsSharedMemory
@DependentLaunch
@triton.jit
def _grouped_matmul_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, low_rank: tl.tensor, factor: tl.tensor, out: tl.tensor,
    tiles: tl.tensor, gather: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, STRIDE_E: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr,
    RANK: tl.constexpr, BLOCK_RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    # Programs that run together share rows and an expert, so both come from the L2 cache.
    column_tiles: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile = tiles + 3 * (tl.program_id(0) // column_tiles)
    expert, first, end = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    if first >= end:
        return
    row = first + tl.arange(0, BLOCK_M)
    column = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    valid_rows = row < end
    valid_columns = tl.full([BLOCK_N], True, tl.int1) if N % BLOCK_N == 0 else column < N

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if low_rank is not None:
        rows, columns = low_rank + row.to(tl.int64) * RANK, factor + expert * RANK * N + column
        total = _accumulate(total, rows, valid_rows, columns, valid_columns, N, RANK, BLOCK_RANK)
    rows, columns = x + _select(gather, row, valid_rows) * K, weight + expert * STRIDE_E + column * STRIDE_N
    total = _accumulate(total, rows, valid_rows, columns, valid_columns, STRIDE_K, K, BLOCK_K)
    if bias is not None:
        total += tl.load(bias + expert * N + column, valid_columns, 0.0).to(tl.float32)[None, :]
    offsets = row.to(tl.int64)[:, None] * N + column[None, :]
    tl.store(out + offsets, total.to(out.dtype.element_ty), valid_rows[:, None] & valid_columns[None, :])


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    groups: Groups,
    *,
    bias: Tensor | None = None,
    update: tuple[Tensor, Tensor] | None = None,
    gather: Tensor | None = None,
) -> Tensor:
    """Compute `out[row] = weight[expert] @ x[gather[row]] + bias[expert]` for each row.

    `gather` defaults to the identity. `weight` is [experts, out, in], with any strides. `update` is a
    [rows, rank] tensor and an [experts, rank, out] factor, whose product is added.
    """
    columns = weight.shape[1]
    config = _config(columns, groups.regime, "narrow")
    low_rank, factor = (part.contiguous() for part in update) if update else (None, None)
    rank = update[0].shape[1] if update else 0
    out = x.new_empty(len(groups.pairs), columns)
    _grouped_matmul_kernel[(len(groups.tiles) * triton.cdiv(columns, config["BLOCK_N"]),)](
        x.contiguous(), weight, None if bias is None else bias.contiguous(), low_rank, factor, out,
        groups.tiles, gather, *weight.shape[1:], *weight.stride(),
        rank, 16 if rank <= 16 else 32, TILE_ROWS[groups.regime], **config,
    )  # fmt: skip
    return out


@FitsSharedMemory
@triton.jit
def _grouped_outer_kernel(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, bounds: tl.tensor,
    left_gather: tl.tensor, right_gather: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, STRIDE_E: tl.constexpr, STRIDE_M: tl.constexpr, STRIDE_N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    column_tiles: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    expert = tl.program_id(1).to(tl.int64)
    m = tl.program_id(0) // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    end = tl.load(bounds + 2 * expert + 1)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(tl.load(bounds + 2 * expert), end, BLOCK_K):
        row = start + tl.arange(0, BLOCK_K)
        valid = row < end
        left_rows, right_rows = _select(left_gather, row, valid), _select(right_gather, row, valid)
        left_tile = tl.load(left + left_rows[None, :] * M + m, valid[None, :] & (m < M), 0.0)
        right_tile = tl.load(right + right_rows[:, None] * N + n, valid[:, None] & (n < N), 0.0)
        total = tl.dot(left_tile, right_tile, total)
    offsets = expert * STRIDE_E + m * STRIDE_M + n * STRIDE_N
    tl.store(out + offsets, total.to(out.dtype.element_ty), (m < M) & (n < N))


def grouped_outer(
    left: Tensor,
    right: Tensor,
    groups: Groups,
    *,
    left_gather: Tensor | None = None,
    right_gather: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sum the outer products of `left[left_gather[row]]` and `right[right_gather[row]]` for each expert.

    This is a weight's gradient. An expert without rows gets zeros. If one operand is narrow, pass it second.
    """
    if out is None:
        out = left.new_empty(len(groups.bounds), left.shape[1], right.shape[1])
    experts, height, width = out.shape
    config = _config(width, "outer", "narrow_outer")
    if left_gather is not None or right_gather is not None:
        # Triton gives half of the stages to the indices, so this keeps the number of tiles in flight.
        config = config | {"num_stages": 2 * config["num_stages"] - 1}
    tiles = triton.cdiv(height, config["BLOCK_M"]) * triton.cdiv(width, config["BLOCK_N"])
    _grouped_outer_kernel[(tiles, experts)](
        left.contiguous(), right.contiguous(), out, groups.bounds, left_gather, right_gather,
        height, width, *out.stride(), **config,
    )  # fmt: skip
    return out
