"""Where the attention kernels find a program's span, queries and keys."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Heads(NamedTuple):
    """The kernels' KEY_HEADS, GROUP, DIM and SCALE."""

    key_heads: int
    group: int
    """Query heads for each key head."""
    dim: int
    scale: float
    """Of the scores, for exponentials of base 2."""

    @classmethod
    def of(cls, qkv: Tensor, key_heads: int) -> "Heads":
        _, heads, dim = qkv.shape
        return cls(key_heads, heads // key_heads - 2, dim, math.log2(math.e) / math.sqrt(dim))


@triton.jit
def find_span(spans: tl.tensor, tiles: tl.tensor, KEY_HEADS: tl.constexpr) -> Any:
    """This program's tile and key head, and the fields of its `packing.Span`."""
    tile, rest = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    span = spans + rest // KEY_HEADS * 5
    first, length, prompt_first = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    return tile, rest % KEY_HEADS, first, length, prompt_first, tl.load(span + 3), tl.load(span + 4)


@triton.jit
def query_places(
    pair: tl.tensor, key_head: tl.tensor, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr
) -> Any:
    """Offsets in `qkv` and in the result, for pairs of a row and one of a key head's query heads."""
    row, head = (pair // GROUP).to(tl.int64), key_head * GROUP + pair % GROUP
    source, target = (row * (KEY_HEADS * (GROUP + 2)) + head) * DIM, (row * (KEY_HEADS * GROUP) + head) * DIM
    return source[:, None] + tl.arange(0, DIM)[None, :], target[:, None] + tl.arange(0, DIM)[None, :]


@triton.jit
def key_rows(
    position: tl.tensor,
    first: tl.tensor,
    prompt_first: tl.tensor,
    before: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
) -> Any:
    """Offsets in `qkv` of the rows that a span sees at some positions: its prompt's, then its own."""
    row = position + tl.where(position < before, prompt_first, first - before)
    return (row.to(tl.int64) * (KEY_HEADS * (GROUP + 2) * DIM))[:, None]
