"""Attention over the paged KV cache in Triton. `attention.py` documents the public functions.

`triton_softmax.py` says what gives these kernels the bits of training. Here a layer's KV cache is [pages,
kv_heads, 2, PAGE_SIZE, head_dim]. It is passed as a tensor that holds its address, so that CUDA graphs stay
valid when the cache is freed and allocated again.
"""

from itertools import accumulate
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.attention import PAGE_SIZE, AttentionSettings, DecodeLayout
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.split_kv import READ_BITS, SPLIT_SIZE, partial_floats
from rlctl.engine.kernels.triton_softmax import add_block, finish_softmax, init_softmax, merge_split
from rlctl.engine.kernels.triton_spans import (
    NARROW_HEAD,
    Heads,
    find_span,
    first_block,
    is_visible,
    load_queries,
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
from rlctl.engine.kernels.triton_tma import describe_memory, load_rows

PAGED_CONFIG = {"BLOCK_M": 64, "num_warps": 4, "num_stages": 5}  # two stages go to looking pages up
# Shared memory holds three such programs, which hide each other's latency, or one that has a pipeline.
WIDE_DECODE_CONFIG = {"BLOCK_M": 16, "num_warps": 4, "num_stages": 2}
_MERGED_SPLITS = 4
_FIELD_STARTS = tl.constexpr(tuple(accumulate(READ_BITS, initial=0)))


@triton.jit
def _field(read: tl.tensor, INDEX: tl.constexpr) -> Any:
    return ((read & (2 ** _FIELD_STARTS.value[INDEX + 1] - 1)) >> _FIELD_STARTS.value[INDEX]).to(tl.int32)


@triton.jit
def _add_page(
    state: tl.tuple, query: tl.tensor, position: tl.tensor, cache: tl.tuple, block: tl.tensor,
    start: tl.tensor, end: tl.tensor, SCALE: tl.constexpr, WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr,
) -> Any:  # fmt: skip
    """Add a KV head's block of a page, whose first position is `start`. A slot from `end` on is not read.

    `cache` has the descriptor, its base and the address of the layer's cache.
    """
    HEAD_DIM: tl.constexpr = query.shape[1]
    BYTES: tl.constexpr = PAGE_SIZE * HEAD_DIM * query.dtype.primitive_bitwidth // 8
    keys = cache[2] + block.to(tl.int64) * 2 * BYTES
    key = load_rows(cache[0], cache[1], keys, end - start, PAGE_SIZE, HEAD_DIM)
    value = load_rows(cache[0], cache[1], keys + BYTES, end - start, PAGE_SIZE, HEAD_DIM)
    visible = is_visible(tl.arange(0, PAGE_SIZE)[None, :], (position - start)[:, None], WINDOW)
    return add_block(state, tl.where(visible, tl.dot(query, tl.trans(key)), float("-inf")), value, SCALE)


@FitsSharedMemory
@DependentLaunch
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["address", "tables"])
def _decode_kernel(
    qkv: tl.tensor, memory: tl.tensor_descriptor, address: tl.tensor, positions: tl.tensor,
    last_positions: tl.tensor, tables: tl.tensor, tokens: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, SPLIT_SIZE: tl.constexpr, SEGMENT_ROWS: tl.constexpr,
    PARTIAL: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Write the softmax state of each segment of a `split_kv.Schedule`, for one lane and one KV head."""
    lane, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    lanes, tiles = as_pointer(tl.load(tables), tl.int32), as_pointer(tl.load(tables + 1), tl.int32)
    segments, reads = as_pointer(tl.load(tables + 2), tl.int32), as_pointer(tl.load(tables + 3), tl.int64)
    partials, cache = as_pointer(tl.load(tables + 4), tl.float32), (memory, qkv, tl.load(address))
    for tile in range(tl.load(lanes + lane), tl.load(lanes + lane + 1)):
        first_read, end_read = tl.load(tiles + 2 * tile + 1), tl.load(tiles + 2 * tile + 3)
        end_row = tl.load(tiles + 2 * tile + 2) * SEGMENT_ROWS
        for first_row in range(tl.load(tiles + 2 * tile) * SEGMENT_ROWS, end_row, BLOCK_M):
            row = first_row + tl.arange(0, BLOCK_M)
            valid, segment = row < end_row, row // SEGMENT_ROWS
            sequence = tl.load(segments + 2 * segment, mask=valid, other=0)
            split = tl.load(segments + 2 * segment + 1, mask=valid, other=0)
            pair = sequence * SEGMENT_ROWS + row % SEGMENT_ROWS
            wait_for_previous_kernel()  # only now, since the host wrote the tables before the step began
            position = tl.load(positions + pair // GROUP, mask=valid, other=-1).to(tl.int32)
            qkv_offsets, _ = query_offsets(pair, kv_head, KV_HEADS, GROUP, HEAD_DIM)
            query = tl.load(qkv + qkv_offsets, mask=valid[:, None], other=0.0)
            state = init_softmax(None, None, BLOCK_M, HEAD_DIM)
            for index in range(first_read, end_read):
                read = tl.load(reads + index)
                owner, start = _field(read, 2), _field(read, 3) * PAGE_SIZE
                block = _field(read, 4) * KV_HEADS + kv_head
                end = tl.load(last_positions + owner).to(tl.int32) + 1
                end = tl.where(_field(read, 0) == 1, start + PAGE_SIZE, end)  # its owner may have ended
                attends = (sequence >= owner) & (sequence < owner + _field(read, 1))
                seen = tl.where(attends & (split == start // SPLIT_SIZE), position, -1)
                state = _add_page(state, query, seen, cache, block, start, end, SCALE, WINDOW, PAGE_SIZE)
            head = ((split.to(tl.int64) * tokens + pair // GROUP) * KV_HEADS + kv_head) * GROUP + pair % GROUP
            partial = partials + head * PARTIAL
            tl.store(partial + HEAD_DIM, state[0], mask=valid)
            tl.store(partial + HEAD_DIM + 1, state[1], mask=valid)
            tl.store(partial[:, None] + tl.arange(0, HEAD_DIM)[None, :], state[2], mask=valid[:, None])
    wait_for_previous_kernel()  # a lane can be empty


@DependentLaunch
@triton.jit(do_not_specialize_on_alignment=["tables"])
def _merge_kernel(
    sinks: tl.tensor, out: tl.tensor, positions: tl.tensor, tables: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr, SPLIT_SIZE: tl.constexpr,
    PARTIAL: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits of one of a token's heads. `SPLITS` of them are loaded at a time."""
    partials = as_pointer(tl.load(tables + 4), tl.float32)
    wait_for_previous_kernel()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)[None, :]
    head = tl.program_id(1) + tl.arange(0, 1)
    position = tl.load(positions + token).to(tl.int32)
    total, end = init_softmax(sinks, head, 1, HEAD_DIM), tl.cdiv(position + 1, SPLIT_SIZE)
    for first in range(first_block(position, WINDOW, SPLIT_SIZE), end, SPLITS):
        for offset in tl.static_range(SPLITS):
            split = tl.full([1], offset, tl.int32) + first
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
    qkv: tl.tensor, memory: tl.tensor_descriptor, address: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    page_table: tl.tensor, spans: tl.tensor, table_width: tl.tensor, tiles: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, SPLIT_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head, first_row, length, sequence, prefix_len, _ = find_span(spans, tiles, KV_HEADS)
    if tile * BLOCK_M >= length * GROUP:
        return
    query, row, valid, position, _qkv_offsets, out_offsets = load_queries(
        qkv, tile, kv_head, first_row, length, prefix_len, KV_HEADS, GROUP, HEAD_DIM, BLOCK_M
    )
    cache = (memory, qkv, tl.load(address))
    first_key = first_block(prefix_len + tile * BLOCK_M // GROUP, WINDOW, PAGE_SIZE) * PAGE_SIZE
    end = prefix_len + tl.minimum(length, (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
    total = init_softmax(sinks, kv_head * GROUP + row % GROUP, BLOCK_M, HEAD_DIM)
    for split_start in range(first_key // SPLIT_SIZE * SPLIT_SIZE, end, SPLIT_SIZE):
        split, split_end = init_softmax(None, None, BLOCK_M, HEAD_DIM), split_start + SPLIT_SIZE
        for start in range(tl.maximum(first_key, split_start), tl.minimum(end, split_end), PAGE_SIZE):
            block = tl.load(page_table + sequence * table_width + start // PAGE_SIZE) * KV_HEADS + kv_head
            split = _add_page(split, query, position, cache, block, start, end, SCALE, WINDOW, PAGE_SIZE)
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
    return PAGED_CONFIG, 2


def schedule_sizes(heads: int, kv_heads: int, head_dim: int, width: int) -> tuple[int, int]:
    """Return the lanes that fill the GPU, and the segments that fill a tile."""
    launch, programs = _decode_config(head_dim)
    lanes = max(1, programs * multiprocessors() // kv_heads)
    return lanes, max(1, launch["BLOCK_M"] // (width * heads // kv_heads))


def paged_decode(qkv: Tensor, settings: AttentionSettings, cache: Tensor, layout: DecodeLayout) -> Tensor:
    heads, positions = Heads.of(qkv, settings), layout.positions
    query_heads, partial = heads.kv_heads * heads.group, partial_floats(1, heads.head_dim)
    _decode_kernel[(layout.lanes * heads.kv_heads,)](
        qkv, describe_memory(qkv, PAGE_SIZE), cache, positions, layout.last_positions, layout.tables,
        len(qkv), *heads, PAGE_SIZE, SPLIT_SIZE, positions.shape[1] * heads.group, partial,
        **_decode_config(heads.head_dim)[0], enable_fp_fusion=False,
    )  # fmt: skip
    out = qkv.new_empty(len(qkv), query_heads, heads.head_dim)
    _merge_kernel[len(qkv), query_heads](
        settings.sinks, out, positions, layout.tables, query_heads, heads.head_dim, heads.window, SPLIT_SIZE,
        partial, _MERGED_SPLITS, num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def paged_extend(
    qkv: Tensor, settings: AttentionSettings, cache: Tensor, page_table: Tensor, packing: Packing
) -> Tensor:
    heads = Heads.of(qkv, settings)
    out = qkv.new_empty(len(qkv), heads.kv_heads * heads.group, heads.head_dim)
    tiles = triton.cdiv(packing.max_length * heads.group, PAGED_CONFIG["BLOCK_M"])
    _extend_kernel[(tiles * heads.kv_heads * len(packing.spans),)](
        qkv, describe_memory(qkv, PAGE_SIZE), cache, settings.sinks, out, page_table, packing.span_table,
        page_table.stride(0), tiles, *heads, PAGE_SIZE, SPLIT_SIZE, **PAGED_CONFIG, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def store_kv(qkv: Tensor, kv_heads: int, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    _, heads, head_dim = qkv.shape
    block = triton.next_power_of_2(2 * kv_heads)
    _store_kv_kernel[(len(rows),)](
        qkv, cache, rows, slots, kv_heads, heads // kv_heads - 2, head_dim, PAGE_SIZE, block
    )
