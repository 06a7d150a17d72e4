"""The gradient of packed attention. One program owns each value that is written, so it is deterministic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.triton_spans import Heads, find_span, key_rows, query_places

BY_QUERY = {"KEYS": 32, "ROWS": 64, "num_warps": 4, "num_stages": 3}
BY_KEY = {"KEYS": 64, "ROWS": 32, "num_warps": 4, "num_stages": 3}


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _by_query(
    qkv: tl.tensor,
    out: tl.tensor,
    by_out: tl.tensor,
    by_qkv: tl.tensor,
    normalisers: tl.tensor,
    baselines: tl.tensor,
    spans: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Also leaves each row's baseline: the mean, under its weights, of the gradient of those weights."""
    tile, key_head, first, length, prompt_first, before, _ = find_span(spans, tiles, KEY_HEADS)
    tile = tiles - 1 - tile
    if tile * ROWS < length * GROUP:
        row = tile * ROWS + tl.arange(0, ROWS)
        real, position = row < length * GROUP, before + row // GROUP
        source, target = query_places(first * GROUP + row, key_head, KEY_HEADS, GROUP, DIM)
        query = tl.load(qkv + source, mask=real[:, None], other=0.0)
        incoming = tl.load(by_out + target, mask=real[:, None], other=0.0)
        result = tl.load(out + target, mask=real[:, None], other=0.0)
        baseline = tl.sum(incoming.to(tl.float32) * result.to(tl.float32), 1)
        pair = (key_head * tokens + first) * GROUP + row
        tl.store(baselines + pair, baseline, mask=real)
        normaliser = tl.load(normalisers + pair, mask=real, other=0.0)

        keys = qkv + (KEY_HEADS * GROUP + key_head) * DIM + tl.arange(0, DIM)[None, :]
        end = before + tl.minimum(length, (tile * ROWS + ROWS - 1) // GROUP + 1)
        total = tl.zeros([ROWS, DIM], tl.float32)
        for start in range(0, end, KEYS):
            column = start + tl.arange(0, KEYS)
            block = keys + key_rows(column, first, prompt_first, before, KEY_HEADS, GROUP, DIM)
            key = tl.load(block, mask=column[:, None] < end, other=0.0)
            value = tl.load(block + KEY_HEADS * DIM, mask=column[:, None] < end, other=0.0)
            weights = tl.exp2(tl.dot(query, tl.trans(key)) * SCALE - normaliser[:, None])
            weights = tl.where(column[None, :] <= position[:, None], weights, 0.0)
            by_score = weights * (tl.dot(incoming, tl.trans(value)) - baseline[:, None])
            total = tl.dot(by_score.to(key.dtype), key, total)
        tl.store(by_qkv + source, (total * DIM**-0.5).to(query.dtype), mask=real[:, None])


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _by_key(
    qkv: tl.tensor,
    by_out: tl.tensor,
    by_qkv: tl.tensor,
    normalisers: tl.tensor,
    baselines: tl.tensor,
    spans: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A key is seen by the rows from its own to its span's `seen_until`: for a prompt, the whole group."""
    tile, key_head, first, length, _, _, seen_until = find_span(spans, tiles, KEY_HEADS)
    if tile * KEYS < length:
        own = first + tile * KEYS + tl.arange(0, KEYS)
        mine = own[:, None] < first + length
        place = (own.to(tl.int64) * (GROUP + 2) + GROUP) * KEY_HEADS + key_head
        offsets = (place * DIM)[:, None] + tl.arange(0, DIM)[None, :]
        key = tl.load(qkv + offsets, mask=mine, other=0.0)
        value = tl.load(qkv + offsets + KEY_HEADS * DIM, mask=mine, other=0.0)
        by_key, by_value = tl.zeros([KEYS, DIM], tl.float32), tl.zeros([KEYS, DIM], tl.float32)
        for start in range((first + tile * KEYS) * GROUP, seen_until * GROUP, ROWS):
            pair = start + tl.arange(0, ROWS)
            real = pair < seen_until * GROUP
            source, target = query_places(pair, key_head, KEY_HEADS, GROUP, DIM)
            query = tl.load(qkv + source, mask=real[:, None], other=0.0)
            incoming = tl.load(by_out + target, mask=real[:, None], other=0.0)
            normaliser = tl.load(normalisers + key_head * tokens * GROUP + pair, mask=real, other=0.0)
            baseline = tl.load(baselines + key_head * tokens * GROUP + pair, mask=real, other=0.0)
            weights = tl.exp2(tl.dot(key, tl.trans(query)) * SCALE - normaliser[None, :])
            weights = tl.where(own[:, None] * GROUP <= pair[None, :], weights, 0.0)
            by_value = tl.dot(weights.to(key.dtype), incoming, by_value)
            by_score = weights * (tl.dot(value, tl.trans(incoming)) - baseline[None, :])
            by_key = tl.dot(by_score.to(key.dtype), query, by_key)
        tl.store(by_qkv + offsets, (by_key * DIM**-0.5).to(key.dtype), mask=mine)
        tl.store(by_qkv + offsets + KEY_HEADS * DIM, by_value.to(key.dtype), mask=mine)


def gradient(
    qkv: Tensor, out: Tensor, normalisers: Tensor, by_out: Tensor, heads: Heads, packing: Packing
) -> Tensor:
    by_qkv, baselines = torch.empty_like(qkv), torch.empty_like(normalisers)
    shared = (by_out, by_qkv, normalisers, baselines, packing.table, len(qkv))
    spans = heads.key_heads * len(packing.spans)
    tiles = triton.cdiv(packing.longest * heads.group, BY_QUERY["ROWS"])
    _by_query[(tiles * spans,)](qkv, out, *shared, tiles, *heads, **BY_QUERY)
    tiles = triton.cdiv(packing.longest, BY_KEY["KEYS"])
    _by_key[(tiles * spans,)](qkv, *shared, tiles, *heads, **BY_KEY)
    return by_qkv
