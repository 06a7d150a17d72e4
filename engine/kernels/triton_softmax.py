"""The online softmax of attention. Training, prefill and decoding share these functions, and so their bits.

Keys are read in blocks of a page. The blocks of a split are added up in order, from an empty state, and then
the splits are merged in order. Blocks and splits are aligned to the sequence's start. A block or a split that
is masked for a row leaves that row exactly as it was, so a row's result does not depend on the rest of its
tile.

A state is each row's maximum, its denominator and its weighted sum of values. Every caller disables FP
fusion, which the compiler might apply in only one of them.
"""

from typing import Any

import triton
import triton.language as tl

from rlctl.engine.kernels.triton_spans import LOG2_E, NARROW_HEAD


@triton.jit
def init_softmax(sinks: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr) -> Any:
    """Return an empty state. The maximum is finite, because a row's first block may be wholly masked."""
    row_max, row_sum = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        row_max, row_sum = tl.load(sinks + head).to(tl.float32) * LOG2_E, row_sum + 1
    return row_max, row_sum, tl.zeros([ROWS, HEAD_DIM], tl.float32)


@triton.jit
def add_block(state: tl.tuple, scores: tl.tensor, value: tl.tensor, SCALE: tl.constexpr) -> Any:
    row_max, row_sum, acc = state
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    rescale = tl.exp2(row_max - new_max)
    probs = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None]))
    if value.shape[1] > NARROW_HEAD:
        # An MMA sums a row in one order whatever the tile, so decoding can use tiles of fewer rows.
        ones = tl.full([value.shape[0], 16], 1, value.dtype)
        block_sum = tl.max(tl.dot(probs.to(value.dtype), ones), 1)
    else:
        # This order depends on the tile's layout, so every kernel has tiles of 64 rows and 4 warps.
        block_sum = tl.sum(probs, 1)
    row_sum = tl.fma(row_sum, rescale, block_sum)
    return new_max, row_sum, tl.dot(probs.to(value.dtype), value, acc * rescale[:, None])


@triton.jit
def merge_split(total: tl.tuple, split: tl.tuple) -> Any:
    new_max = tl.maximum(total[0], split[0])
    old_scale, split_scale = tl.exp2(total[0] - new_max), tl.exp2(split[0] - new_max)
    row_sum = tl.fma(total[1], old_scale, split[1] * split_scale)
    return new_max, row_sum, tl.fma(total[2], old_scale[:, None], split[2] * split_scale[:, None])


@triton.jit
def finish_softmax(state: tl.tuple) -> Any:
    """Return each row's output, which is 0 for a row that saw no key."""
    _, row_sum, acc = state
    return acc * (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
