"""The index arithmetic that the forward and backward attention kernels share."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.attention import AttentionSettings

LOG2_E = tl.constexpr(math.log2(math.e))
NARROW_HEAD = tl.constexpr(128)


class Heads(NamedTuple):
    """The kernels' constants KV_HEADS, GROUP, HEAD_DIM, SCALE and WINDOW, in that order."""

    kv_heads: int
    group: int
    """The query heads that share a KV head."""
    head_dim: int
    scale: float
    """The softmax scale, times log2(e) because the kernels use `exp2`."""
    window: int | None

    @classmethod
    def of(cls, qkv: Tensor, settings: AttentionSettings) -> "Heads":
        _, heads, head_dim = qkv.shape
        group = heads // settings.kv_heads - 2
        return cls(settings.kv_heads, group, head_dim, LOG2_E.value * settings.scale, settings.window)

    @property
    def is_wide(self) -> bool:
        """Whether a head is too large for the usual tiles to fit in shared memory and registers."""
        return bool(self.head_dim > NARROW_HEAD.value)


@triton.jit
def first_block(position: tl.tensor, WINDOW: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """Return the index of the first block of keys that the token at `position` attends to."""
    block = 0
    if WINDOW is not None:
        block = tl.maximum(position - WINDOW + 1, 0) // BLOCK
    return block


@triton.jit
def is_visible(column: tl.tensor, position: tl.tensor, WINDOW: tl.constexpr) -> Any:
    """Return whether the token at `position` attends to the key at `column`."""
    visible = column <= position
    if WINDOW is not None:
        visible = visible & (column > position - WINDOW)
    return visible


@triton.jit
def find_span(spans: tl.tensor, tiles: tl.tensor, KV_HEADS: tl.constexpr) -> Any:
    """Return this program's tile and KV head, followed by the fields of its `packing.Span`."""
    tile, program = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    span = spans + program // KV_HEADS * 5
    first_row, length, prompt_row = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    return tile, program % KV_HEADS, first_row, length, prompt_row, tl.load(span + 3), tl.load(span + 4)


@triton.jit
def query_offsets(
    pair: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr
) -> Any:
    """Return offsets in `qkv` and in the output. `pair` numbers the (row, query head) pairs of a KV head."""
    row, head = (pair // GROUP).to(tl.int64), kv_head * GROUP + pair % GROUP
    qkv_start = (row * (KV_HEADS * (GROUP + 2)) + head) * HEAD_DIM
    out_start = (row * (KV_HEADS * GROUP) + head) * HEAD_DIM
    column = tl.arange(0, HEAD_DIM)[None, :]
    return qkv_start[:, None] + column, out_start[:, None] + column


@triton.jit
def load_queries(
    qkv: tl.tensor, tile: tl.tensor, kv_head: tl.tensor, first_row: tl.tensor, length: tl.tensor,
    prefix_len: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr,
) -> Any:  # fmt: skip
    """Return a tile of a span's queries, then its rows, which of them exist, their positions and offsets."""
    row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    valid, position = row < length * GROUP, prefix_len + row // GROUP
    qkv_offsets, out_offsets = query_offsets(first_row * GROUP + row, kv_head, KV_HEADS, GROUP, HEAD_DIM)
    query = tl.load(qkv + qkv_offsets, mask=valid[:, None], other=0.0)
    return query, row, valid, position, qkv_offsets, out_offsets


@triton.jit
def key_offsets(
    position: tl.tensor, first_row: tl.tensor, prompt_row: tl.tensor, prefix_len: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> Any:  # fmt: skip
    """Return the offsets in `qkv` of a span's rows at these positions, which may be in its prompt."""
    row = position + tl.where(position < prefix_len, prompt_row, first_row - prefix_len)
    return (row.to(tl.int64) * (KV_HEADS * (GROUP + 2) * HEAD_DIM))[:, None]
