"""`attention.packed` in Triton: FlashAttention for training and prefill, with the bits of decoding.

A tile's rows are pairs of a token and one of the query heads that share a KV head. `triton_softmax.py` says
what keeps the result exact.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels import triton_attention_backward
from rlctl.engine.kernels.attention import PAGE_SIZE, AttentionSettings
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.split_kv import SPLIT_SIZE
from rlctl.engine.kernels.triton_softmax import add_block, finish_softmax, init_softmax, merge_split
from rlctl.engine.kernels.triton_spans import (
    Heads,
    find_span,
    first_block,
    is_visible,
    key_offsets,
    load_queries,
)
from rlctl.engine.kernels.triton_target import FitsSharedMemory

PACKED_CONFIG = {"BLOCK_M": 64, "num_warps": 4, "num_stages": 3}
WIDE_PACKED_CONFIG = PACKED_CONFIG | {"num_stages": 2}


@FitsSharedMemory
@triton.jit(do_not_specialize=["tokens", "tiles"])
def _packed_kernel(
    qkv: tl.tensor, sinks: tl.tensor, out: tl.tensor, lse: tl.tensor, spans: tl.tensor, tokens: tl.tensor,
    tiles: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, SPLIT_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head, first_row, length, prompt_row, prefix_len, _ = find_span(spans, tiles, KV_HEADS)
    tile = tiles - 1 - tile  # the tiles with the most keys start first
    if tile * BLOCK_M >= length * GROUP:
        return
    query, row, valid, position, _qkv_offsets, out_offsets = load_queries(
        qkv, tile, kv_head, first_row, length, prefix_len, KV_HEADS, GROUP, HEAD_DIM, BLOCK_M
    )
    keys = qkv + (KV_HEADS * GROUP + kv_head) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    first_position = prefix_len + tile * BLOCK_M // GROUP
    first_key = first_block(first_position, WINDOW, PAGE_SIZE) * PAGE_SIZE
    first_masked = (first_position + 1) // PAGE_SIZE * PAGE_SIZE if WINDOW is None else first_key
    end = prefix_len + tl.minimum(length, (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
    total = init_softmax(sinks, kv_head * GROUP + row % GROUP, BLOCK_M, HEAD_DIM)
    for split_start in range(first_key // SPLIT_SIZE * SPLIT_SIZE, end, SPLIT_SIZE):
        split, split_end = init_softmax(None, None, BLOCK_M, HEAD_DIM), split_start + SPLIT_SIZE
        if WINDOW is None:
            for start in range(split_start, tl.minimum(first_masked, split_end), PAGE_SIZE):
                column = start + tl.arange(0, PAGE_SIZE)
                offsets = key_offsets(column, first_row, prompt_row, prefix_len, KV_HEADS, GROUP, HEAD_DIM)
                scores = tl.dot(query, tl.trans(tl.load(keys + offsets)))
                split = add_block(split, scores, tl.load(keys + offsets + KV_HEADS * HEAD_DIM), SCALE)
        for start in range(tl.maximum(first_masked, split_start), tl.minimum(end, split_end), PAGE_SIZE):
            column = start + tl.arange(0, PAGE_SIZE)
            block = keys + key_offsets(column, first_row, prompt_row, prefix_len, KV_HEADS, GROUP, HEAD_DIM)
            key = tl.load(block, mask=column[:, None] < end, other=0.0)
            value = tl.load(block + KV_HEADS * HEAD_DIM, mask=column[:, None] < end, other=0.0)
            visible = is_visible(column[None, :], position[:, None], WINDOW)
            scores = tl.where(visible, tl.dot(query, tl.trans(key)), float("-inf"))
            split = add_block(split, scores, value, SCALE)
        total = merge_split(total, split)
    tl.store(out + out_offsets, finish_softmax(total).to(query.dtype), mask=valid[:, None])
    tl.store(lse + (kv_head * tokens + first_row) * GROUP + row, total[0] + tl.log2(total[1]), mask=valid)


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, sinks: Tensor | None, heads: Heads, packing: Packing) -> Tensor:
        out = qkv.new_empty(len(qkv), heads.kv_heads * heads.group, heads.head_dim)
        lse = qkv.new_empty(heads.kv_heads, len(qkv), heads.group, dtype=torch.float32)
        launch = WIDE_PACKED_CONFIG if heads.is_wide else PACKED_CONFIG
        tiles = triton.cdiv(packing.max_length * heads.group, launch["BLOCK_M"])
        _packed_kernel[(tiles * heads.kv_heads * len(packing.spans),)](
            qkv, sinks, out, lse, packing.span_table, len(qkv), tiles, *heads, PAGE_SIZE, SPLIT_SIZE,
            **launch, enable_fp_fusion=False,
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
