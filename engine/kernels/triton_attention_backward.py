"""The backward pass of packed attention. It uses no atomics, so it is deterministic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.triton_spans import (
    LOG2_E,
    Heads,
    find_span,
    first_block,
    is_visible,
    key_offsets,
    load_queries,
    query_offsets,
)
from rlctl.engine.kernels.triton_target import FitsSharedMemory, is_hopper

GRAD_QUERY_CONFIG = {"BLOCK_N": 32, "BLOCK_M": 64, "num_warps": 4, "num_stages": 3}
GRAD_KV_CONFIG = {"BLOCK_N": 64, "BLOCK_M": 32, "num_warps": 4, "num_stages": 3}
# With heads of 256, these take all of an H100's shared memory.
WIDE_GRAD_QUERY_CONFIG = {"BLOCK_N": 32, "BLOCK_M": 128, "num_warps": 8, "num_stages": 3}
WIDE_GRAD_KV_CONFIG = {"BLOCK_N": 128, "BLOCK_M": 32, "num_warps": 8, "num_stages": 3}
_PROGRAMS = 256  # about two for each of an H100's multiprocessors
_MIN_SPLITS = 4


@FitsSharedMemory
@triton.jit(do_not_specialize=["tokens", "tiles"])
def _grad_query_kernel(
    qkv: tl.tensor, out: tl.tensor, grad_out: tl.tensor, grad_qkv: tl.tensor, lse: tl.tensor,
    deltas: tl.tensor, spans: tl.tensor, tokens: tl.tensor, tiles: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of the queries, and each row's `delta = sum(grad_out * out)` for the next kernel."""
    tile, kv_head, first_row, length, prompt_row, prefix_len, _ = find_span(spans, tiles, KV_HEADS)
    tile = tiles - 1 - tile
    if tile * BLOCK_M < length * GROUP:
        query, row, valid, position, qkv_offsets, out_offsets = load_queries(
            qkv, tile, kv_head, first_row, length, prefix_len, KV_HEADS, GROUP, HEAD_DIM, BLOCK_M
        )
        grad_rows = tl.load(grad_out + out_offsets, mask=valid[:, None], other=0.0)
        out_rows = tl.load(out + out_offsets, mask=valid[:, None], other=0.0)
        delta = tl.sum(grad_rows.to(tl.float32) * out_rows.to(tl.float32), 1)
        pair = (kv_head * tokens + first_row) * GROUP + row
        tl.store(deltas + pair, delta, mask=valid)
        row_lse = tl.load(lse + pair, mask=valid, other=0.0)

        keys = qkv + (KV_HEADS * GROUP + kv_head) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        end = prefix_len + tl.minimum(length, (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
        grad_query = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
        first_key = first_block(prefix_len + tile * BLOCK_M // GROUP, WINDOW, BLOCK_N) * BLOCK_N
        for start in range(first_key, end, BLOCK_N):
            column = start + tl.arange(0, BLOCK_N)
            block = keys + key_offsets(column, first_row, prompt_row, prefix_len, KV_HEADS, GROUP, HEAD_DIM)
            key = tl.load(block, mask=column[:, None] < end, other=0.0)
            value = tl.load(block + KV_HEADS * HEAD_DIM, mask=column[:, None] < end, other=0.0)
            probs = tl.exp2(tl.dot(query, tl.trans(key)) * SCALE - row_lse[:, None])
            probs = tl.where(is_visible(column[None, :], position[:, None], WINDOW), probs, 0.0)
            grad_scores = probs * (tl.dot(grad_rows, tl.trans(value)) - delta[:, None])
            grad_query = tl.dot(grad_scores.to(key.dtype), key, grad_query)
        tl.store(grad_qkv + qkv_offsets, (grad_query * (SCALE / LOG2_E)).to(query.dtype), mask=valid[:, None])


@FitsSharedMemory
@triton.jit(do_not_specialize=["tokens", "tiles"])
def _grad_kv_kernel(
    qkv: tl.tensor, positions: tl.tensor, grad_out: tl.tensor, grad_qkv: tl.tensor, lse: tl.tensor,
    deltas: tl.tensor, spans: tl.tensor, partials: tl.tensor, tokens: tl.tensor, tiles: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of the keys if `KEYS`, and of the values if `VALUES`.

    The rows from a key's own to its span's `visible_end` attend to it. For a prompt, that is the whole group.
    With `partials`, the grid's second axis splits those rows, and each program writes its own sum there.
    """
    tile, kv_head, first_row, length, _, prefix_len, visible_end = find_span(spans, tiles, KV_HEADS)
    if tile * BLOCK_N < length:
        in_tile = tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        key_row, in_span = first_row + in_tile, in_tile < length
        key_index = (key_row.to(tl.int64) * (GROUP + 2) + GROUP) * KV_HEADS + kv_head
        offsets = key_index * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        key = tl.load(qkv + offsets, mask=in_span, other=0.0)
        value = tl.load(qkv + offsets + KV_HEADS * HEAD_DIM, mask=in_span, other=0.0)
        grad_key = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
        grad_value = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
        if WINDOW is not None:
            # If the last window over this tile ends within the span, the later rows are skipped.
            window_end = (tile + 1) * BLOCK_N + WINDOW
            visible_end = tl.where(window_end <= length, first_row + window_end, visible_end)
        first_pair, end_pair = (first_row + tile * BLOCK_N) * GROUP, visible_end * GROUP
        if partials is not None:
            share = tl.cdiv(end_pair - first_pair, tl.num_programs(1) * BLOCK_M) * BLOCK_M
            first_pair += tl.program_id(1) * share
            end_pair = tl.minimum(end_pair, first_pair + share)
        for start in range(first_pair, end_pair, BLOCK_M):
            pair = start + tl.arange(0, BLOCK_M)
            valid = pair < end_pair
            qkv_offsets, out_offsets = query_offsets(pair, kv_head, KV_HEADS, GROUP, HEAD_DIM)
            query = tl.load(qkv + qkv_offsets, mask=valid[:, None], other=0.0)
            grad_rows = tl.load(grad_out + out_offsets, mask=valid[:, None], other=0.0)
            row_lse = tl.load(lse + kv_head * tokens * GROUP + pair, mask=valid, other=0.0)
            visible = key_row * GROUP <= pair[None, :]
            if WINDOW is not None:
                position = tl.load(positions + pair // GROUP, mask=valid, other=0).to(tl.int32)
                visible = is_visible(prefix_len + in_tile, position[None, :], WINDOW)
            probs = tl.where(visible, tl.exp2(tl.dot(key, tl.trans(query)) * SCALE - row_lse[None, :]), 0.0)
            if VALUES:
                grad_value = tl.dot(probs.to(key.dtype), grad_rows, grad_value)
            if KEYS:
                delta = tl.load(deltas + kv_head * tokens * GROUP + pair, mask=valid, other=0.0)
                grad_scores = probs * (tl.dot(value, tl.trans(grad_rows)) - delta[None, :])
                grad_key = tl.dot(grad_scores.to(key.dtype), query, grad_key)
        if partials is None:
            key_out, value_out = grad_qkv + offsets, grad_qkv + offsets + KV_HEADS * HEAD_DIM
        else:
            sums = partials + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * (
                2 * BLOCK_N * HEAD_DIM
            )
            key_out = sums + tl.arange(0, BLOCK_N)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
            value_out = key_out + BLOCK_N * HEAD_DIM
        if KEYS:
            tl.store(key_out, grad_key * (SCALE / LOG2_E), mask=in_span)
        if VALUES:
            tl.store(value_out, grad_value, mask=in_span)


@triton.jit(do_not_specialize=["tiles", "splits"])
def _sum_splits_kernel(
    partials: tl.tensor, grad_qkv: tl.tensor, spans: tl.tensor, tiles: tl.tensor, splits: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Add up, in order, the partial gradients of one key and its value."""
    tile, kv_head, first_row, length, _, _, _ = find_span(spans, tiles, KV_HEADS)
    in_span = tile * BLOCK_N + tl.program_id(1)
    if in_span < length:
        is_value, column = tl.arange(0, 2)[:, None], tl.arange(0, HEAD_DIM)[None, :]
        total = tl.zeros([2, HEAD_DIM], tl.float32)
        for split in tl.range(splits, loop_unroll_factor=4):
            part = (tl.program_id(0).to(tl.int64) * splits + split) * 2 + is_value
            total += tl.load(partials + (part * BLOCK_N + tl.program_id(1)) * HEAD_DIM + column)
        head = ((first_row + in_span).to(tl.int64) * (GROUP + 2) + GROUP + is_value) * KV_HEADS + kv_head
        tl.store(grad_qkv + head * HEAD_DIM + column, total)


def _splits(packing: Packing, kv_heads: int, block: int) -> tuple[int, int]:
    """Return the tiles of the longest shared prompt, and into how many parts to split a tile's rows.

    A whole group attends to its prompt. With few KV heads, the prompts' few programs would outlast the rest.
    """
    lengths = [span.length for span in packing.spans if span.is_shared]
    if not lengths:
        return 0, 0
    tiles = triton.cdiv(max(lengths), block)
    affordable = len(packing.tokens) // (len(lengths) * tiles * block)  # as many partial sums as tokens
    return tiles, min(affordable, _PROGRAMS // (len(lengths) * tiles * kv_heads))


def backward(
    qkv: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    heads: Heads,
    packing: Packing,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of `qkv` and the sinks. `lse` has each row's log-sum-exp in base 2."""
    grad_qkv, deltas = torch.empty_like(qkv), torch.empty_like(lse)
    query_launch, kv_launch = GRAD_QUERY_CONFIG, GRAD_KV_CONFIG
    if heads.is_wide and is_hopper():
        query_launch, kv_launch = WIDE_GRAD_QUERY_CONFIG, WIDE_GRAD_KV_CONFIG
    tensors, block = (grad_out, grad_qkv, lse, deltas), kv_launch["BLOCK_N"]
    tiles = triton.cdiv(packing.max_length * heads.group, query_launch["BLOCK_M"])
    _grad_query_kernel[(tiles * heads.kv_heads * len(packing.spans),)](
        qkv, out, *tensors, packing.span_table, len(qkv), tiles, *heads, **query_launch
    )

    def grad_kv(spans: Tensor, tiles: int, partials: Tensor | None) -> None:
        grid = tiles * heads.kv_heads * len(spans), 1 if partials is None else partials.shape[1]
        # For a wide head, both accumulators together would not fit in the registers.
        for keys, values in [(True, False), (False, True)] if heads.is_wide else [(True, True)]:
            _grad_kv_kernel[grid](
                qkv, packing.positions, *tensors, spans, partials, len(qkv), tiles, *heads, keys, values,
                **kv_launch,
            )  # fmt: skip

    unsplit, (tiles, splits) = packing.span_table, _splits(packing, heads.kv_heads, block)
    if splits >= _MIN_SPLITS:
        prompts, unsplit = packing.split_span_tables
        partials = lse.new_empty(tiles * heads.kv_heads * len(prompts), splits, 2, block, heads.head_dim)
        grad_kv(prompts, tiles, partials)
        _sum_splits_kernel[len(partials), block](
            partials, grad_qkv, prompts, tiles, splits, *heads[:3], block
        )
    grad_kv(unsplit, triton.cdiv(packing.max_length, block), None)
    if sinks is None:
        return grad_qkv, None
    sink_probs = torch.exp2(sinks.float().view(heads.kv_heads, 1, heads.group) * LOG2_E.value - lse)
    return grad_qkv, -(sink_probs * deltas).sum(1).flatten().to(sinks.dtype)
