"""Attention in plain torch, for devices and dtypes that the Triton kernels do not serve.

`qkv` is [tokens, heads, head_dim], with the query heads first, then the key heads, then the value heads.
Results are [tokens, query heads, head_dim]. A layer's KV cache is [slots, 2 * kv_heads, head_dim].
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.engine.kernels.packing import Packing

PAGE_SIZE = 64
"""The tokens in a page of the KV cache, which are also a block of keys in the Triton kernels."""


def _spans(qkv: Tensor, kv_heads: int, packing: Packing) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each span's queries, with the keys and values that they attend to."""
    for span, rows in zip(packing.spans, qkv.split([span.length for span in packing.spans]), strict=True):
        query, span_kv = rows.split([qkv.shape[1] - 2 * kv_heads, 2 * kv_heads], 1)
        if not span.prefix_len:
            prompt_kv = span_kv
        yield query, torch.cat([prompt_kv, span_kv]) if span.prefix_len else span_kv


def packed(qkv: Tensor, kv_heads: int, packing: Packing) -> Tensor:
    """Compute causal attention over packed sequences, a span at a time."""
    results = []
    for query, kv in _spans(qkv, kv_heads, packing):
        rows, keys = len(query), len(kv)
        mask = None if rows == keys else qkv.new_ones(rows, keys, dtype=torch.bool).tril(keys - rows)
        key, value = kv.transpose(0, 1)[None].chunk(2, 1)
        out = F.scaled_dot_product_attention(
            query.transpose(0, 1)[None], key, value, mask, is_causal=mask is None, enable_gqa=True
        )
        results.append(out[0].transpose(0, 1))
    return torch.cat(results)


def _token_by_token(query: Tensor, kv: Tensor, positions: Tensor) -> Tensor:
    """Attend with each token as a batch entry, over whole pages, so that only its position sets its shape."""
    key, value = kv.transpose(1, 2).chunk(2, 1)
    mask = torch.arange(kv.shape[1], device=kv.device) <= positions[:, None, None, None]
    grouped_query = query.unflatten(1, (key.shape[1], -1))
    return F.scaled_dot_product_attention(grouped_query, key, value, mask).flatten(1, 2)


def _page_by_page(query: Tensor, pages: Tensor, prefix_len: int) -> Iterator[Tensor]:
    """Attend as decoding does, for the tokens from position `prefix_len` on, a page of them at a time."""
    keys = prefix_len + len(query)
    for start in range(prefix_len // PAGE_SIZE * PAGE_SIZE, keys, PAGE_SIZE):
        low, high = max(start, prefix_len), min(start + PAGE_SIZE, keys)
        shared = pages[: start + PAGE_SIZE].expand(high - low, -1, -1, -1)
        positions = torch.arange(low, high, device=query.device)
        yield _token_by_token(query[low - prefix_len : high - prefix_len], shared, positions)


def packed_exact(qkv: Tensor, kv_heads: int, packing: Packing) -> Tensor:
    """Compute `packed`, with the same bits as `paged_decode`."""
    results: list[Tensor] = []
    for query, kv in _spans(qkv.detach(), kv_heads, packing):
        pages = F.pad(kv, (0, 0, 0, 0, 0, -len(kv) % PAGE_SIZE))
        results += _page_by_page(query, pages, len(kv) - len(query))
    if not qkv.requires_grad:
        return torch.cat(results)
    # This adds zero, with the gradient of `packed`. Token by token, autograd would copy each token's keys.
    differentiable = packed(qkv, kv_heads, packing)
    return torch.cat(results) + (differentiable - differentiable.detach())


def store_kv(qkv: Tensor, kv_heads: int, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    """Write the keys and values of `rows` to their `slots` in the KV cache."""
    cache[slots] = qkv[rows, -2 * kv_heads :]


def paged_decode(qkv: Tensor, kv_heads: int, cache: Tensor, page_table: Tensor, positions: Tensor) -> Tensor:
    """Attend for one new token of each sequence. A row of `page_table` lists a sequence's pages."""
    query = qkv[:, : -2 * kv_heads]
    pages = cache.unflatten(0, (-1, PAGE_SIZE))
    counts = positions // PAGE_SIZE + 1
    result = query.new_empty(query.shape)
    for count in counts.unique().tolist():
        rows = (counts == count).nonzero()[:, 0]
        kv = pages.index_select(0, page_table[rows, :count].flatten()).view(len(rows), -1, *cache.shape[1:])
        result[rows] = _token_by_token(query[rows], kv, positions[rows])
    return result


def paged_extend(qkv: Tensor, kv_heads: int, cache: Tensor, page_table: Tensor, packing: Packing) -> Tensor:
    """Attend for several new tokens of each sequence, with the same bits as `paged_decode`.

    The keys and values of the new tokens must be in the KV cache already.
    """
    results: list[Tensor] = []
    for span in packing.spans:
        page_ids = page_table[span.prompt_row, : -(-(span.prefix_len + span.length) // PAGE_SIZE)]
        pages = cache.unflatten(0, (-1, PAGE_SIZE)).index_select(0, page_ids).flatten(0, 1)
        query = qkv[span.first_row : span.first_row + span.length, : -2 * kv_heads]
        results += _page_by_page(query, pages, span.prefix_len)
    return torch.cat(results)
