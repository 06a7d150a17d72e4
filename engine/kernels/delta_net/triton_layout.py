"""How the Gated DeltaNet kernels find their rows: tables of spans and of chunks, and shared arithmetic."""

import itertools
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.devices import upload
from rlctl.engine.kernels.packing import Packing

CHUNK = tl.constexpr(64)
"""Each span is cut into chunks of this many tokens, from its own start."""

# The fields of a row of the span table. A span's history is the rows that its convolution reads before its
# own. PROMPT is the index of a continuation's prompt, or -1. A prompt's CONTINUATIONS follow it in the table.
FIRST_ROW, LENGTH, HISTORY_END, HISTORY_LEN, FIRST_CHUNK, PROMPT, CONTINUATIONS, SPAN_FIELDS = (
    tl.constexpr(field) for field in range(8)
)


class Layout(NamedTuple):
    spans: Tensor
    """The span table, in the order of `Packing.spans`."""
    chunks: Tensor
    """[chunks, 2]: the index of each chunk's span, and the chunk's offset in that span."""
    prompts: list[int]
    """For each span, the index of the span whose final state it starts from, or -1."""
    stages: list[list[int]]
    """The spans without a prompt, and then the continuations, if there are any. The longest come first."""

    @classmethod
    @lru_cache(maxsize=1)  # every layer asks for the same layout, in both passes
    def of(cls, packing: Packing, cached_rows: int | None = None) -> "Layout":
        """With `cached_rows`, each span's history is that many rows of a state, in place of its prompt."""
        spans, device = packing.spans, packing.tokens.device
        by_row = {span.first_row: index for index, span in enumerate(spans) if not span.prefix_len}
        prompts = [
            by_row[span.prompt_row] if span.prefix_len and cached_rows is None else -1 for span in spans
        ]
        continuations = Counter(prompts)
        table, chunks = [], list[tuple[int, int]]()
        for index, span in enumerate(spans):
            history = (span.prompt_row + span.prefix_len, span.prefix_len)
            if cached_rows is not None:
                history = ((index + 1) * cached_rows, cached_rows)
            table.append((*span[:2], *history, len(chunks), prompts[index], continuations[index]))
            chunks += zip(itertools.repeat(index), range(0, span.length, CHUNK.value))
        order = sorted(range(len(spans)), key=lambda index: -spans[index].length)
        stages = [[i for i in order if prompts[i] < 0], [i for i in order if prompts[i] >= 0]]
        tables = (upload(np.array(rows, np.int32), device) for rows in (table, chunks))
        return cls(next(tables), next(tables), prompts, list(filter(None, stages)))


@triton.jit
def find_rows(spans: tl.tensor, chunks: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> Any:
    """Return a tile's row of the span table, its tokens' offsets in that span, their rows, and their mask.

    The tiles number all chunks' pieces of ROWS tokens.
    """
    chunk = chunks + tile // (CHUNK // ROWS) * 2
    span = spans + tl.load(chunk) * SPAN_FIELDS
    offset = tl.load(chunk + 1) + (tile % (CHUNK // ROWS)).to(tl.int32) * ROWS + tl.arange(0, ROWS)
    return span, offset, (tl.load(span + FIRST_ROW) + offset).to(tl.int64), offset < tl.load(span + LENGTH)


@triton.jit
def load_rows(columns: tl.tensor, row: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> Any:
    """Load a tile of a matrix. `columns` points into the matrix's first row."""
    return tl.load(columns[None, :] + row[:, None] * WIDTH, mask=valid[:, None], other=0.0)


@triton.jit
def store_rows(
    columns: tl.tensor, row: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    tl.store(columns[None, :] + row[:, None] * WIDTH, tile.to(columns.dtype.element_ty), mask=valid[:, None])


@triton.jit
def fast_sigmoid(x: tl.tensor) -> Any:
    """This takes 5 instructions. `tl.sigmoid` takes 12, to keep results below 1e-38."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def sum_squares(x: tl.tensor) -> Any:
    """Return [rows, 1]. The sum is pairwise, so its order does not depend on the layout of the tile."""
    tl.static_assert(x.shape[1] <= 128)
    x = x * x
    for _ in tl.static_range(7):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    return x


@triton.jit
def decay_between(log_from_start: tl.tensor) -> Any:
    token = tl.arange(0, log_from_start.shape[0])
    exponent = log_from_start[:, None] - log_from_start[None, :]
    return tl.exp(tl.where(token[:, None] >= token[None, :], exponent, float("-inf")))


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _invert(lower: tl.tensor) -> Any:
    """Return the inverse of I plus the part of `lower` below the diagonal.

    Each step joins pairs of inverted blocks on the diagonal, starting from blocks of 2.
    """
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -lower, 0.0)).to(lower.dtype)
    # A short chunk is solved inside a loop, which is pipelined only if it has no inner loop.
    LEVELS: tl.constexpr = _log2(lower.shape[0])
    for level in tl.range(1, LEVELS, loop_unroll_factor=LEVELS - 1 if lower.shape[0] < CHUNK else 1):
        corners = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0).to(lower.dtype)
        inverse -= tl.dot(tl.dot(inverse, corners).to(lower.dtype), inverse).to(lower.dtype)
    return inverse


@triton.jit
def solve(key: tl.tensor, beta: tl.tensor, between: tl.tensor) -> Any:
    """Return a chunk's `solver`, which `triton_chunk_states.py` defines."""
    # The decay factors out of the inverse. What remains is at most 1 in size, which suits float16.
    overlap = tl.dot(key, tl.trans(key)) * beta[:, None]
    inverse = _invert(overlap.to(tl.float32 if key.dtype == tl.float32 else tl.float16))
    return (inverse.to(tl.float32) * between).to(key.dtype)
