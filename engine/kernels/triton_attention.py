"""FlashAttention in Triton. Training, prefill and decoding share one softmax update, and so their bits.

A tile's rows are pairs of a token and one of the query heads that share a KV head. Keys are read in blocks of
a page, aligned to the sequence's start and taken in order. A block that is masked for a row leaves that row
exactly as it was, so a row's result does not depend on the rest of its tile.

`attention.py` documents the public functions. Here a layer's KV cache is [pages, kv_heads, 2, PAGE_SIZE,
head_dim]. It is passed as a tensor that holds its address, so that CUDA graphs stay valid when the cache is
freed and allocated again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels import triton_attention_backward
from rlctl.engine.kernels.attention import PAGE_SIZE, AttentionSettings
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.triton_spans import (
    LOG2_E,
    NARROW_HEAD,
    Heads,
    find_span,
    first_block,
    is_visible,
    key_offsets,
    query_offsets,
)
from rlctl.engine.kernels.triton_target import (
    DependentLaunch,
    FitsSharedMemory,
    as_pointer,
    is_hopper,
    multiprocessors,
    wait_for_previous_kernel,
)

# In a tile of 64 or 128 rows, one warp holds a whole row, so `tl.sum` adds the row up in the same order.
PACKED_CONFIG = {"BLOCK_M": 64, "num_warps": 4, "num_stages": 3}
PAGED_CONFIG = {"BLOCK_M": 64, "num_warps": 4, "num_stages": 5}  # two stages go to looking pages up
WIDE_PACKED_CONFIG = PACKED_CONFIG | {"num_stages": 2}
# Shared memory holds three such programs, which hide each other's latency, or one that has a pipeline.
WIDE_DECODE_CONFIG = {"BLOCK_M": 16, "num_warps": 4, "num_stages": 2}


@triton.jit
def _init_softmax(sinks: tl.tensor, head: tl.tensor, BLOCK_M: tl.constexpr, HEAD_DIM: tl.constexpr) -> Any:
    """Start an online softmax: each row's maximum, its denominator and its weighted sum of values.

    The maximum starts finite, because a row's first block may lie wholly behind its sliding window.
    """
    row_max, row_sum = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        row_max, row_sum = tl.load(sinks + head).to(tl.float32) * LOG2_E, row_sum + 1
    return row_max, row_sum, tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)


@triton.jit
def _update_softmax(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, scores: tl.tensor, value: tl.tensor,
    SCALE: tl.constexpr,
) -> Any:  # fmt: skip
    """Add a block of keys. Callers disable FP fusion, which the compiler might apply in only one of them."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    rescale = tl.exp2(row_max - new_max)
    probs = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None]))
    if value.shape[1] > NARROW_HEAD:
        # An MMA sums a row in one order whatever the tile, so decoding can use tiles of fewer rows.
        ones = tl.full([value.shape[0], 16], 1, value.dtype)
        block_sum = tl.max(tl.dot(probs.to(value.dtype), ones), 1)
    else:
        block_sum = tl.sum(probs, 1)
    row_sum = tl.fma(row_sum, rescale, block_sum)
    return new_max, row_sum, tl.dot(probs.to(value.dtype), value, acc * rescale[:, None])


@FitsSharedMemory
@triton.jit(do_not_specialize=["tokens", "tiles"])
def _packed_kernel(
    qkv: tl.tensor, sinks: tl.tensor, out: tl.tensor, lse: tl.tensor, spans: tl.tensor, tokens: tl.tensor,
    tiles: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head, first_row, length, prompt_row, prefix_len, _ = find_span(spans, tiles, KV_HEADS)
    tile = tiles - 1 - tile  # the tiles with the most keys start first
    if tile * BLOCK_M < length * GROUP:
        row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        valid, position = row < length * GROUP, prefix_len + row // GROUP
        qkv_offsets, out_offsets = query_offsets(first_row * GROUP + row, kv_head, KV_HEADS, GROUP, HEAD_DIM)
        query = tl.load(qkv + qkv_offsets, mask=valid[:, None], other=0.0)
        keys = qkv + (KV_HEADS * GROUP + kv_head) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        first_position = prefix_len + tile * BLOCK_M // GROUP
        end = prefix_len + tl.minimum(length, (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
        row_max, row_sum, acc = _init_softmax(sinks, kv_head * GROUP + row % GROUP, BLOCK_M, HEAD_DIM)
        if WINDOW is None:
            masked_start = (first_position + 1) // PAGE_SIZE * PAGE_SIZE
            for start in range(0, masked_start, PAGE_SIZE):
                column = start + tl.arange(0, PAGE_SIZE)
                offsets = key_offsets(column, first_row, prompt_row, prefix_len, KV_HEADS, GROUP, HEAD_DIM)
                scores = tl.dot(query, tl.trans(tl.load(keys + offsets)))
                value = tl.load(keys + offsets + KV_HEADS * HEAD_DIM)
                row_max, row_sum, acc = _update_softmax(row_max, row_sum, acc, scores, value, SCALE)
        else:
            masked_start = first_block(first_position, WINDOW, PAGE_SIZE) * PAGE_SIZE
        for start in range(masked_start, end, PAGE_SIZE):
            column = start + tl.arange(0, PAGE_SIZE)
            block = keys + key_offsets(column, first_row, prompt_row, prefix_len, KV_HEADS, GROUP, HEAD_DIM)
            key = tl.load(block, mask=column[:, None] < end, other=0.0)
            value = tl.load(block + KV_HEADS * HEAD_DIM, mask=column[:, None] < end, other=0.0)
            visible = is_visible(column[None, :], position[:, None], WINDOW)
            scores = tl.where(visible, tl.dot(query, tl.trans(key)), float("-inf"))
            row_max, row_sum, acc = _update_softmax(row_max, row_sum, acc, scores, value, SCALE)
        tl.store(out + out_offsets, (acc / row_sum[:, None]).to(query.dtype), mask=valid[:, None])
        tl.store(lse + (kv_head * tokens + first_row) * GROUP + row, row_max + tl.log2(row_sum), mask=valid)


@FitsSharedMemory
@DependentLaunch
@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["address"])
def _decode_kernel(
    qkv: tl.tensor, sinks: tl.tensor, out: tl.tensor, address: tl.tensor, page_table: tl.tensor,
    positions: tl.tensor, table_width: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    sequence, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row, in_page = tl.arange(0, BLOCK_M), tl.arange(0, PAGE_SIZE)
    qkv_offsets, out_offsets = query_offsets(sequence * GROUP + row, kv_head, KV_HEADS, GROUP, HEAD_DIM)
    query = tl.load(qkv + qkv_offsets, mask=row[:, None] < GROUP, other=0.0)
    position = tl.load(positions + sequence).to(tl.int32)
    keys = as_pointer(tl.load(address), qkv.dtype.element_ty) + kv_head * 2 * PAGE_SIZE * HEAD_DIM
    offsets = in_page[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    row_max, row_sum, acc = _init_softmax(sinks, kv_head * GROUP + row % GROUP, BLOCK_M, HEAD_DIM)
    for index in range(first_block(position, WINDOW, PAGE_SIZE), position // PAGE_SIZE + 1):
        page = tl.load(page_table + sequence * table_width + index).to(tl.int64)
        block = keys + page * (KV_HEADS * 2 * PAGE_SIZE * HEAD_DIM) + offsets
        visible = is_visible(index * PAGE_SIZE + in_page, position, WINDOW)
        key = tl.load(block, mask=visible[:, None], other=0.0)
        value = tl.load(block + PAGE_SIZE * HEAD_DIM, mask=visible[:, None], other=0.0)
        scores = tl.where(visible[None, :], tl.dot(query, tl.trans(key)), float("-inf"))
        row_max, row_sum, acc = _update_softmax(row_max, row_sum, acc, scores, value, SCALE)
    tl.store(out + out_offsets, (acc / row_sum[:, None]).to(query.dtype), mask=row[:, None] < GROUP)


@FitsSharedMemory
@triton.jit(do_not_specialize=["table_width", "tiles"], do_not_specialize_on_alignment=["address"])
def _extend_kernel(
    qkv: tl.tensor, sinks: tl.tensor, out: tl.tensor, address: tl.tensor, page_table: tl.tensor,
    spans: tl.tensor, table_width: tl.tensor, tiles: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head, first_row, length, sequence, prefix_len, _ = find_span(spans, tiles, KV_HEADS)
    if tile * BLOCK_M < length * GROUP:
        row, in_page = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, PAGE_SIZE)
        valid, position = row < length * GROUP, prefix_len + row // GROUP
        qkv_offsets, out_offsets = query_offsets(first_row * GROUP + row, kv_head, KV_HEADS, GROUP, HEAD_DIM)
        query = tl.load(qkv + qkv_offsets, mask=valid[:, None], other=0.0)
        end = prefix_len + tl.minimum(length, (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
        keys = as_pointer(tl.load(address), qkv.dtype.element_ty) + kv_head * 2 * PAGE_SIZE * HEAD_DIM
        offsets = in_page[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        row_max, row_sum, acc = _init_softmax(sinks, kv_head * GROUP + row % GROUP, BLOCK_M, HEAD_DIM)
        first_position = prefix_len + tile * BLOCK_M // GROUP
        for index in range(first_block(first_position, WINDOW, PAGE_SIZE), tl.cdiv(end, PAGE_SIZE)):
            page = tl.load(page_table + sequence * table_width + index).to(tl.int64)
            block = keys + page * (KV_HEADS * 2 * PAGE_SIZE * HEAD_DIM) + offsets
            column = index * PAGE_SIZE + in_page
            key = tl.load(block, mask=column[:, None] < end, other=0.0)
            value = tl.load(block + PAGE_SIZE * HEAD_DIM, mask=column[:, None] < end, other=0.0)
            visible = is_visible(column[None, :], position[:, None], WINDOW)
            scores = tl.where(visible, tl.dot(query, tl.trans(key)), float("-inf"))
            row_max, row_sum, acc = _update_softmax(row_max, row_sum, acc, scores, value, SCALE)
        tl.store(out + out_offsets, (acc / row_sum[:, None]).to(query.dtype), mask=valid[:, None])


@DependentLaunch
@triton.jit(do_not_specialize_on_alignment=["address"])
def _store_kv_kernel(
    qkv: tl.tensor, address: tl.tensor, rows: tl.tensor, slots: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    row, slot = tl.load(rows + tl.program_id(0)), tl.load(slots + tl.program_id(0))
    head, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    valid = head < 2 * KV_HEADS
    values = tl.load(qkv + ((row * (GROUP + 2) + GROUP) * KV_HEADS + head) * HEAD_DIM + column, mask=valid)
    block = (slot // PAGE_SIZE * KV_HEADS + head % KV_HEADS) * 2 + head // KV_HEADS
    cache = as_pointer(tl.load(address), qkv.dtype.element_ty)
    tl.store(cache + (block * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_DIM + column, values, mask=valid)


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, sinks: Tensor | None, heads: Heads, packing: Packing) -> Tensor:
        out = qkv.new_empty(len(qkv), heads.kv_heads * heads.group, heads.head_dim)
        lse = qkv.new_empty(heads.kv_heads, len(qkv), heads.group, dtype=torch.float32)
        launch = WIDE_PACKED_CONFIG if heads.is_wide else PACKED_CONFIG
        tiles = triton.cdiv(packing.max_length * heads.group, launch["BLOCK_M"])
        _packed_kernel[(tiles * heads.kv_heads * len(packing.spans),)](
            qkv, sinks, out, lse, packing.span_table, len(qkv), tiles, *heads, PAGE_SIZE, **launch,
            enable_fp_fusion=False,
        )  # fmt: skip
        ctx.save_for_backward(qkv, sinks, out, lse)
        ctx.heads, ctx.packing = heads, packing
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, sinks, out, lse = ctx.saved_tensors
        grad_qkv, grad_sinks = triton_attention_backward.backward(
            qkv, sinks, out, lse, grad_out.contiguous(), ctx.heads, ctx.packing
        )
        return grad_qkv, grad_sinks, None, None


def packed(qkv: Tensor, settings: AttentionSettings, packing: Packing) -> Tensor:
    return _PackedAttention.apply(qkv, settings.sinks, Heads.of(qkv, settings), packing)  # type: ignore[no-untyped-call, no-any-return]


def paged_decode(
    qkv: Tensor, settings: AttentionSettings, cache: Tensor, page_table: Tensor, positions: Tensor
) -> Tensor:
    heads = Heads.of(qkv, settings)
    out = qkv.new_empty(len(qkv), heads.kv_heads * heads.group, heads.head_dim)
    launch, programs = PAGED_CONFIG, len(qkv) * heads.kv_heads
    if heads.is_wide and is_hopper():  # where the instructions for small and large tiles round alike
        launch = WIDE_DECODE_CONFIG
        if programs <= multiprocessors():
            launch = launch | {"num_stages": PAGED_CONFIG["num_stages"]}
    launch = launch | {"BLOCK_M": max(launch["BLOCK_M"], triton.next_power_of_2(heads.group))}
    _decode_kernel[(programs,)](
        qkv, settings.sinks, out, cache, page_table, positions, page_table.stride(0), *heads, PAGE_SIZE,
        **launch, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def paged_extend(
    qkv: Tensor, settings: AttentionSettings, cache: Tensor, page_table: Tensor, packing: Packing
) -> Tensor:
    heads = Heads.of(qkv, settings)
    out = qkv.new_empty(len(qkv), heads.kv_heads * heads.group, heads.head_dim)
    tiles = triton.cdiv(packing.max_length * heads.group, PAGED_CONFIG["BLOCK_M"])
    _extend_kernel[(tiles * heads.kv_heads * len(packing.spans),)](
        qkv, settings.sinks, out, cache, page_table, packing.span_table, page_table.stride(0), tiles, *heads,
        PAGE_SIZE, **PAGED_CONFIG, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def store_kv(qkv: Tensor, kv_heads: int, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    _, heads, head_dim = qkv.shape
    block = triton.next_power_of_2(2 * kv_heads)
    _store_kv_kernel[(len(rows),)](
        qkv, cache, rows, slots, kv_heads, heads // kv_heads - 2, head_dim, PAGE_SIZE, block
    )
