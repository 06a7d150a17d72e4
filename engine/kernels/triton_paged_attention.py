"""Attention over the paged KV cache in Triton. `attention.py` documents the public functions.

`triton_softmax.py` says what gives these kernels the bits of training. Here a layer's KV cache is [pages,
kv_heads, 2, PAGE_SIZE, head_dim]. It is passed as a tensor that holds its address, so that CUDA graphs stay
valid when the cache is freed and allocated again.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.attention import PAGE_SIZE, AttentionSettings, DecodeLayout
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.split_kv import SPLIT_SIZE, partial_floats
from rlctl.engine.kernels.triton_softmax import add_block, finish_softmax, init_softmax, merge_split
from rlctl.engine.kernels.triton_spans import (
    NARROW_HEAD,
    Heads,
    find_span,
    first_block,
    is_visible,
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

PAGED_CONFIG = {"BLOCK_M": 64, "num_warps": 4, "num_stages": 5}  # two stages go to looking pages up
DECODE_CONFIG = PAGED_CONFIG | {"num_stages": 7}
# Shared memory holds three such programs, which hide each other's latency, or one that has a pipeline.
WIDE_DECODE_CONFIG = {"BLOCK_M": 16, "num_warps": 4, "num_stages": 2}
_MERGED_HEADS, _MERGED_SPLITS = 1, 4


@triton.jit
def _add_page(
    state: tl.tuple, query: tl.tensor, position: tl.tensor, keys: tl.tensor, column: tl.tensor,
    end: tl.tensor, SCALE: tl.constexpr, WINDOW: tl.constexpr,
) -> Any:  # fmt: skip
    """Add the keys at `column`, whose addresses are `keys`. A slot from `end` on may hold anything."""
    block = keys[:, None] + tl.arange(0, query.shape[1])[None, :]
    key = tl.load(block, mask=column[:, None] < end, other=0.0)
    value = tl.load(block + column.shape[0] * query.shape[1], mask=column[:, None] < end, other=0.0)
    visible = is_visible(column[None, :], position[:, None], WINDOW)
    return add_block(state, tl.where(visible, tl.dot(query, tl.trans(key)), float("-inf")), value, SCALE)


@FitsSharedMemory
@DependentLaunch
@triton.jit(
    do_not_specialize=["tokens"], do_not_specialize_on_alignment=["address", "last_positions", "tables"]
)
def _decode_kernel(
    qkv: tl.tensor, address: tl.tensor, positions: tl.tensor, last_positions: tl.tensor, tables: tl.tensor,
    tokens: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr, PARTIAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Write the softmax state of each segment of a `split_kv.Schedule`. A sequence has `WIDTH` tokens."""
    lane, kv_head, in_page = (
        tl.program_id(0) // KV_HEADS,
        tl.program_id(0) % KV_HEADS,
        tl.arange(0, PAGE_SIZE),
    )
    lanes, tiles = as_pointer(tl.load(tables), tl.int32), as_pointer(tl.load(tables + 1), tl.int32)
    segments, reads = as_pointer(tl.load(tables + 2), tl.int32), as_pointer(tl.load(tables + 3), tl.int32)
    partials = as_pointer(tl.load(tables + 4), tl.float32)
    cache = as_pointer(tl.load(address), qkv.dtype.element_ty)
    first_tile, end_tile = tl.load(lanes + lane), tl.load(lanes + lane + 1)
    wait_for_previous_kernel()  # the host wrote the tables before the step began
    for tile in range(first_tile, end_tile):
        first_read, end_read = tl.load(tiles + 2 * tile + 1), tl.load(tiles + 2 * tile + 3)
        end_row = tl.load(tiles + 2 * tile + 2) * WIDTH * GROUP
        for first_row in range(tl.load(tiles + 2 * tile) * WIDTH * GROUP, end_row, BLOCK_M):
            row = first_row + tl.arange(0, BLOCK_M)
            valid, segment = row < end_row, row // (WIDTH * GROUP)
            pair = tl.load(segments + 2 * segment, mask=valid, other=0) * WIDTH * GROUP + row % (
                WIDTH * GROUP
            )
            split = tl.load(segments + 2 * segment + 1, mask=valid, other=0).to(tl.int64)
            position = tl.load(positions + pair // GROUP, mask=valid, other=-1).to(tl.int32)
            qkv_offsets, _ = query_offsets(pair, kv_head, KV_HEADS, GROUP, HEAD_DIM)
            query = tl.load(qkv + qkv_offsets, mask=valid[:, None], other=0.0)
            state = init_softmax(None, None, BLOCK_M, HEAD_DIM)
            for index in range(first_read, end_read):
                read = reads + index * 7
                column, prefix_len = tl.load(read + 1) + in_page, tl.load(read + 6)
                page = tl.where(column < prefix_len, tl.load(read + 5), tl.load(read)).to(tl.int64)
                keys = cache + ((page * KV_HEADS + kv_head) * 2 * PAGE_SIZE + in_page) * HEAD_DIM
                end = tl.maximum(prefix_len, tl.load(last_positions + tl.load(read + 4)).to(tl.int32) + 1)
                attends = (segment >= tl.load(read + 2)) & (segment < tl.load(read + 3))
                state = _add_page(
                    state, query, tl.where(attends, position, -1), keys, column, end, SCALE, WINDOW
                )
            head = ((split * tokens + pair // GROUP) * KV_HEADS + kv_head) * GROUP + pair % GROUP
            partial = partials + head * PARTIAL
            tl.store(partial + HEAD_DIM, state[0], mask=valid)
            tl.store(partial + HEAD_DIM + 1, state[1], mask=valid)
            tl.store(partial[:, None] + tl.arange(0, HEAD_DIM)[None, :], state[2], mask=valid[:, None])


@DependentLaunch
@triton.jit(do_not_specialize_on_alignment=["tables"])
def _merge_kernel(
    sinks: tl.tensor, out: tl.tensor, positions: tl.tensor, tables: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr, SPLIT_SIZE: tl.constexpr,
    PARTIAL: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits of some of a token's heads. `SPLITS` of them are loaded at a time."""
    partials = as_pointer(tl.load(tables + 4), tl.float32)
    wait_for_previous_kernel()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)[None, :]
    head = tl.minimum(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), HEADS - 1)
    position = tl.load(positions + token).to(tl.int32)
    total, end = init_softmax(sinks, head, BLOCK, HEAD_DIM), tl.cdiv(position + 1, SPLIT_SIZE)
    for first in range(first_block(position, WINDOW, SPLIT_SIZE), end, SPLITS):
        for offset in tl.static_range(SPLITS):
            split = tl.full([BLOCK], offset, tl.int32) + first
            partial = partials + ((split.to(tl.int64) * tl.num_programs(0) + token) * HEADS + head) * PARTIAL
            row_max = tl.load(partial + HEAD_DIM, mask=split < end, other=-1e30)
            row_sum = tl.load(partial + HEAD_DIM + 1, mask=split < end, other=0.0)
            acc = tl.load(partial[:, None] + column, mask=split[:, None] < end, other=0.0)
            total = merge_split(total, (row_max, row_sum, acc))
    rows = (token * HEADS + head)[:, None] * HEAD_DIM
    tl.store(out + rows + column, finish_softmax(total).to(out.dtype.element_ty))


@FitsSharedMemory
@triton.jit(do_not_specialize=["table_width", "tiles"], do_not_specialize_on_alignment=["address"])
def _extend_kernel(
    qkv: tl.tensor, sinks: tl.tensor, out: tl.tensor, address: tl.tensor, page_table: tl.tensor,
    spans: tl.tensor, table_width: tl.tensor, tiles: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, SPLIT_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head, first_row, length, sequence, prefix_len, _ = find_span(spans, tiles, KV_HEADS)
    if tile * BLOCK_M >= length * GROUP:
        return
    row, in_page = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, PAGE_SIZE)
    valid, position = row < length * GROUP, prefix_len + row // GROUP
    qkv_offsets, out_offsets = query_offsets(first_row * GROUP + row, kv_head, KV_HEADS, GROUP, HEAD_DIM)
    query = tl.load(qkv + qkv_offsets, mask=valid[:, None], other=0.0)
    cache = as_pointer(tl.load(address), qkv.dtype.element_ty)
    first_key = first_block(prefix_len + tile * BLOCK_M // GROUP, WINDOW, PAGE_SIZE) * PAGE_SIZE
    end = prefix_len + tl.minimum(length, (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
    total = init_softmax(sinks, kv_head * GROUP + row % GROUP, BLOCK_M, HEAD_DIM)
    for split_start in range(first_key // SPLIT_SIZE * SPLIT_SIZE, end, SPLIT_SIZE):
        split, split_end = init_softmax(None, None, BLOCK_M, HEAD_DIM), split_start + SPLIT_SIZE
        for start in range(tl.maximum(first_key, split_start), tl.minimum(end, split_end), PAGE_SIZE):
            page = tl.load(page_table + sequence * table_width + start // PAGE_SIZE).to(tl.int64)
            keys = cache + ((page * KV_HEADS + kv_head) * 2 * PAGE_SIZE + in_page) * HEAD_DIM
            split = _add_page(split, query, position, keys, start + in_page, end, SCALE, WINDOW)
        total = merge_split(total, split)
    tl.store(out + out_offsets, finish_softmax(total).to(query.dtype), mask=valid[:, None])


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


def _decode_config(head_dim: int) -> tuple[dict[str, int], int]:
    """Return the launch configuration, and how many such programs a multiprocessor runs at once."""
    if head_dim > NARROW_HEAD.value and is_hopper():  # where small and large tiles round alike
        return WIDE_DECODE_CONFIG, 3
    return DECODE_CONFIG, 2


def schedule_sizes(heads: int, kv_heads: int, head_dim: int, width: int) -> tuple[int, int]:
    """Return the lanes that fill the GPU, and the segments that fill a tile."""
    launch, programs = _decode_config(head_dim)
    lanes = max(1, programs * multiprocessors() // kv_heads)
    return lanes, max(1, launch["BLOCK_M"] // (width * heads // kv_heads))


def paged_decode(qkv: Tensor, settings: AttentionSettings, cache: Tensor, layout: DecodeLayout) -> Tensor:
    heads, positions = Heads.of(qkv, settings), layout.positions
    query_heads, partial = heads.kv_heads * heads.group, partial_floats(1, heads.head_dim)
    _decode_kernel[(layout.lanes * heads.kv_heads,)](
        qkv, cache, positions, layout.last_positions, layout.tables, len(qkv), *heads, positions.shape[1],
        PAGE_SIZE, partial, **_decode_config(heads.head_dim)[0], enable_fp_fusion=False,
    )  # fmt: skip
    out = qkv.new_empty(len(qkv), query_heads, heads.head_dim)
    _merge_kernel[len(qkv), triton.cdiv(query_heads, _MERGED_HEADS)](
        settings.sinks, out, positions, layout.tables, query_heads, heads.head_dim, heads.window, SPLIT_SIZE,
        partial, _MERGED_HEADS, _MERGED_SPLITS, num_warps=1, enable_fp_fusion=False,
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
        PAGE_SIZE, SPLIT_SIZE, **PAGED_CONFIG, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def store_kv(qkv: Tensor, kv_heads: int, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    _, heads, head_dim = qkv.shape
    block = triton.next_power_of_2(2 * kv_heads)
    _store_kv_kernel[(len(rows),)](
        qkv, cache, rows, slots, kv_heads, heads // kv_heads - 2, head_dim, PAGE_SIZE, block
    )
