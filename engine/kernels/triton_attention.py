"""Attention on CUDA: one body for training, prefill and decoding, so that all three give the same bits.

A tile holds 64 rows, each a pair of a token and one of the query heads that share a key head. Keys are
read in blocks of a page, aligned to the sequence's start and taken in order. A block that a row cannot
see leaves it exactly as it was, so a row's result does not depend on the rest of its tile.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.attention import PAGE
from rlctl.engine.kernels.packing import Packing

_ROWS = 64
_LAUNCH = {"num_warps": 4, "num_stages": 3}
_LOG2_E = math.log2(math.e)


@triton.jit
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    position: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGED: tl.constexpr,
) -> Any:
    """Each row of `query` over the keys up to its `position`. Returns the rows and their log-sum-exp."""
    within = tl.arange(0, PAGE)
    offsets = within[:, None] * STRIDE + tl.arange(0, DIM)[None, :]
    top = tl.full(position.shape, float("-inf"), tl.float32)
    total = tl.zeros(position.shape, tl.float32)
    result = tl.zeros(query.shape, tl.float32)
    for block in range(tl.cdiv(end, PAGE)):
        page = tl.load(pages + block) if PAGED else block
        start = tl.cast(page, tl.int64) * (PAGE * STRIDE)
        column = block * PAGE + within
        key = tl.load(keys + start + offsets, mask=column[:, None] < end, other=0.0)
        value = tl.load(values + start + offsets, mask=column[:, None] < end, other=0.0)
        scores = tl.dot(query, tl.trans(key)) * scale
        scores = tl.where(column[None, :] <= position[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = tl.fma(total, shrink, tl.sum(weights, 1))
        result = tl.dot(weights.to(value.dtype), value, result * shrink[:, None])
        top = new_top
    return result / total[:, None], (top + tl.log2(total)) * 0.6931471805599453


@triton.jit(do_not_specialize=["tokens"])
def _packed(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tile, key_head, span = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_query, first_key = tl.load(query_starts + span), tl.load(key_starts + span)
    length = tl.load(query_starts + span + 1) - first_query
    if tile * ROWS < length * GROUP:
        before = tl.load(key_starts + span + 1) - first_key - length
        row = tile * ROWS + tl.arange(0, ROWS)
        token, head = row // GROUP, key_head * GROUP + row % GROUP
        real = token < length
        place = (first_query + token).to(tl.int64) * (KEY_HEADS * GROUP) + head
        offsets = place[:, None] * DIM + tl.arange(0, DIM)[None, :]
        query = tl.load(queries + offsets, mask=real[:, None], other=0.0)
        end = before + tl.minimum(length, (tile * ROWS + ROWS - 1) // GROUP + 1)
        start = (first_key.to(tl.int64) * KEY_HEADS + key_head) * DIM
        result, normaliser = _attend(
            query, keys + start, values + start, key_starts, before + token, end, scale,
            KEY_HEADS * DIM, DIM, PAGE, False,
        )  # fmt: skip
        tl.store(out + offsets, result.to(query.dtype), mask=real[:, None])
        tl.store(logsumexp + head * tokens + first_query + token, normaliser, mask=real)


@triton.jit
def _cache_at(address: tl.tensor, like: tl.tensor) -> Any:
    """The cache is reached through a stored address, so that CUDA graphs outlive its being freed."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["address"])
def _paged(
    queries: tl.tensor,
    address: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    key_head, sequence = tl.program_id(0), tl.program_id(1)
    row = tl.arange(0, ROWS)
    place = (sequence * KEY_HEADS + key_head) * GROUP + row
    offsets = place[:, None] * DIM + tl.arange(0, DIM)[None, :]
    query = tl.load(queries + offsets, mask=row[:, None] < GROUP, other=0.0)
    position = tl.load(positions + sequence).to(tl.int32)
    keys = _cache_at(address, queries) + key_head * DIM
    result, _ = _attend(
        query, keys, keys + KEY_HEADS * DIM, table + sequence * table_width,
        position + tl.zeros([ROWS], tl.int32), position + 1, scale, 2 * KEY_HEADS * DIM, DIM, PAGE, True,
    )  # fmt: skip
    tl.store(out + offsets, result.to(query.dtype), mask=row[:, None] < GROUP)


@triton.jit(do_not_specialize_on_alignment=["address"])
def _store(
    keys: tl.tensor,
    values: tl.tensor,
    address: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    real = column < WIDTH
    target = _cache_at(address, keys) + tl.load(slots + token) * (2 * WIDTH) + column
    tl.store(target, tl.load(keys + token * WIDTH + column, mask=real), mask=real)
    tl.store(target + WIDTH, tl.load(values + token * WIDTH + column, mask=real), mask=real)


def packed_forward(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float
) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = query.shape
    key_heads = key.shape[1]
    group = heads // key_heads
    out, logsumexp = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
    grid = (triton.cdiv(max(packing.query_lengths) * group, _ROWS), key_heads, len(packing.query_lengths))
    _packed[grid](
        query, key, value, out, logsumexp, packing.query_starts, packing.key_starts, tokens,
        scale * _LOG2_E, key_heads, group, dim, PAGE, _ROWS, **_LAUNCH,
    )  # fmt: skip
    return out, logsumexp


class _Packed(torch.autograd.Function):
    """rlctl's forward pass, with the backward pass of torch's flash attention."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float
    ) -> Tensor:
        out, logsumexp = packed_forward(query, key, value, packing, scale)
        ctx.save_for_backward(query, key, value, out, logsumexp)
        ctx.packing, ctx.scale = packing, scale
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        packing: Packing = ctx.packing
        no_dropout = gradient.new_empty(2, dtype=torch.uint64)
        gradients = torch.ops.aten._flash_attention_backward(
            gradient.contiguous(), *ctx.saved_tensors, packing.query_starts, packing.key_starts,
            max(packing.query_lengths), max(packing.key_lengths), 0.0, True, no_dropout, no_dropout,
            scale=ctx.scale,
        )  # fmt: skip
        return *gradients, None, None


def packed(query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float) -> Tensor:
    """As `attention.packed`, on contiguous tensors."""
    out: Tensor = _Packed.apply(query, key, value, packing, scale)  # type: ignore[no-untyped-call]
    return out


def paged(
    query: Tensor, address: Tensor, table: Tensor, positions: Tensor, key_heads: int, scale: float
) -> Tensor:
    """As `attention.paged`, for the cache whose address is in `address`."""
    sequences, heads, dim = query.shape
    out = torch.empty_like(query)
    _paged[(key_heads, sequences)](
        query, address, table, positions, out, table.stride(0),
        scale * _LOG2_E, key_heads, heads // key_heads, dim, PAGE, _ROWS, **_LAUNCH,
    )  # fmt: skip
    return out


def store(key: Tensor, value: Tensor, address: Tensor, slots: Tensor) -> None:
    """Write each token's key and value to its slot in the cache."""
    width = key.shape[1] * key.shape[2]
    _store[(len(key),)](key, value, address, slots, width, triton.next_power_of_2(width))
