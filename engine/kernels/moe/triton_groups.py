"""Sorts (token, k) pairs by expert, in one launch and without a host sync. A sorted pair is called a row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

CONFIGS = {"decode": {"BLOCK": 1024, "num_warps": 4}, "train": {"BLOCK": 4096, "num_warps": 16}}
TILE_ROWS = {"decode": 64, "train": 128}
"""Both sizes compile to the same MMA instruction, so a row's sum has the same order. Smaller tiles do not."""


class Groups(NamedTuple):
    """The rows of each expert, in the order of their tokens. All tensors are int32."""

    pairs: Tensor
    """[rows]: each row's `token * top_k + k`."""
    tokens: Tensor
    """[rows]: each row's token."""
    rows: Tensor
    """[tokens, top_k]: each pair's row, which is the inverse of `pairs`."""
    bounds: Tensor
    """[experts, 2]: each expert's first row, and the row after its last."""
    tiles: Tensor
    """[tiles, 3]: each tile's expert, first row and expert's end. A tile may be empty."""

    @property
    def regime(self) -> str:
        return _regime(len(self.pairs), len(self.bounds))


def _regime(rows: int, experts: int) -> str:
    """Name the launch configuration: "decode" if an average expert's rows fit the smaller tile."""
    return "decode" if rows <= experts * TILE_ROWS["decode"] else "train"


@DependentLaunch
@triton.jit(do_not_specialize=["count"])
def _group_kernel(
    chosen: tl.tensor, pairs: tl.tensor, tokens: tl.tensor, rows: tl.tensor, bounds: tl.tensor,
    tiles: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program reads all the choices twice, and writes the rows and the tiles of one expert."""
    wait_for_previous_kernel()
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        earlier += (tl.load(chosen + start + lane, start + lane < count, expert) < expert).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, count, BLOCK):
        pair = start + lane
        matches = tl.load(chosen + pair, pair < count, -1) == expert
        row = end + tl.cumsum(matches.to(tl.int32), 0) - 1
        tl.store(pairs + row, pair, matches)
        tl.store(tokens + row, pair // TOP_K, matches)
        tl.store(rows + pair, row, matches)
        end += tl.sum(matches.to(tl.int32))
    tl.store(bounds + 2 * expert, first)
    tl.store(bounds + 2 * expert + 1, end)

    # Each earlier expert is allowed one partial tile, so this program needs none of their counts.
    first_tile, end_tile = first // TILE_ROWS + expert, end // TILE_ROWS + expert + 1
    for start in range(first_tile, end_tile, 128):
        tile = start + tl.arange(0, 128)
        tl.store(tiles + 3 * tile, expert, tile < end_tile)
        tl.store(tiles + 3 * tile + 1, first + (tile - first_tile) * TILE_ROWS, tile < end_tile)
        tl.store(tiles + 3 * tile + 2, end, tile < end_tile)


def group(chosen: Tensor, experts: int) -> Groups:
    """Group the router's choices, which are [tokens, top_k]. No shape depends on their values."""
    rows = chosen.numel()
    regime = _regime(rows, experts)
    if regime == "train" and experts <= torch.iinfo(torch.int16).max:
        chosen = chosen.to(torch.int16)  # every program reads all of them
    shapes = [(rows,), (rows,), chosen.shape, (experts, 2), (rows // TILE_ROWS[regime] + experts, 3)]
    groups = Groups(*(chosen.new_empty(shape, dtype=torch.int32) for shape in shapes))
    _group_kernel[(experts,)](
        chosen.contiguous(), *groups, rows, chosen.shape[1], TILE_ROWS[regime], **CONFIGS[regime]
    )
    return groups
