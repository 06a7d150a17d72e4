"""Attention in plain torch, for devices and dtypes that the Triton kernel does not serve.

Queries are [tokens, heads, dim]; keys and values are [tokens, key heads, dim].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.engine.kernels.packing import Packing

PAGE = 64
"""Tokens in a page of the cache, and in a block of keys of the Triton kernel."""


def packed(query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float) -> Tensor:
    """Causal attention, span by span. `key` and `value` are already gathered by `packing.key_rows`."""

    def spans(rows: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
        return torch.split(rows.transpose(0, 1)[None], lengths, dim=2)

    results = []
    queries = spans(query, packing.query_lengths)
    for q, k, v in zip(
        queries, spans(key, packing.key_lengths), spans(value, packing.key_lengths), strict=True
    ):
        rows, keys = q.shape[2], k.shape[2]
        mask = None if rows == keys else q.new_ones(rows, keys, dtype=torch.bool).tril(keys - rows)
        out = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        results.append(out[0].transpose(0, 1))
    return torch.cat(results)


def paged(query: Tensor, cache: Tensor, table: Tensor, positions: Tensor, scale: float) -> Tensor:
    """One new token per sequence, against a cache of [slots, 2, key heads, dim].

    Only sequences with equally many pages go together, so padding never depends on a batch-mate.
    """
    _, _, key_heads, dim = cache.shape
    pages = cache.view(-1, PAGE, 2, key_heads, dim)
    counts = positions // PAGE + 1
    result = torch.empty_like(query)
    for count in counts.unique().tolist():
        rows = (counts == count).nonzero()[:, 0]
        seen = pages.index_select(0, table[rows, :count].flatten()).view(len(rows), -1, 2, key_heads, dim)
        key, value = seen.permute(2, 0, 3, 1, 4)
        mask = torch.arange(count * PAGE, device=query.device) <= positions[rows, None, None, None]
        grouped = query[rows].view(len(rows), key_heads, -1, dim)
        result[rows] = F.scaled_dot_product_attention(grouped, key, value, mask, scale=scale).flatten(1, 2)
    return result
