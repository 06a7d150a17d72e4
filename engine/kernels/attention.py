"""Attention in plain torch, for devices and dtypes that the Triton kernels do not serve.

`qkv` is [tokens, heads, head_dim], with the query heads first, then the key heads, then the value heads.
Results are [tokens, query heads, head_dim]. A layer's KV cache is [slots, 2 * kv_heads, head_dim].
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.engine.kernels.packing import Packing

PAGE_SIZE = 64
"""The tokens in a page of the KV cache, which are also a block of keys in the Triton kernels."""
_MIN_QUERIES = 4  # with fewer queries for a head of keys, MKL sums in another order
_PROBED_KEYS = range(PAGE_SIZE, 512 + 2 * PAGE_SIZE, PAGE_SIZE)  # torch's kernel takes 512 keys at a time
_PROBED_TOKENS = (*range(_MIN_QUERIES, 33, _MIN_QUERIES), PAGE_SIZE)  # and 32 queries


class AttentionSettings(NamedTuple):
    kv_heads: int
    scale: float
    window: int | None = None
    """With a sliding window, the number of tokens that a token attends to, counting itself."""
    sinks: Tensor | None = None
    """For each query head, a logit that joins the softmax and has no value."""


class DecodeLayout(NamedTuple):
    """Where the tokens of a decode step are. Each sequence has the same number of consecutive tokens."""

    page_table: Tensor
    """A row lists a sequence's pages. Those behind a sliding window may be page 0."""
    positions: Tensor
    """The position of each of a sequence's tokens, or -1 for a token that is only padding."""
    last_positions: Tensor
    """The largest position of each sequence. Only Triton's kernels read this and the following fields."""
    tables: Tensor
    """The addresses of a `split_kv.Schedule`'s tables, and then of the memory for the splits' results."""
    lanes: int


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def first_page(position: int, window: int | None) -> int:
    """Return the first page of a sequence that the token at `position` attends to."""
    return max(0, position - window + 1) // PAGE_SIZE if window else 0


def _span_batches(qkv: Tensor, kv_heads: int, packing: Packing) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the queries of a batch of spans, with the keys and values that they attend to.

    A batch is a prompt, or consecutive continuations of it that have the same length.
    """
    runs = groupby(packing.spans, key=lambda span: (span.prompt_row, span.prefix_len, span.length))
    batches = [list(spans) for _, spans in runs]
    parts = qkv.split([len(spans) * spans[0].length for spans in batches])
    for spans, rows in zip(batches, parts, strict=True):
        query, kv = rows.unflatten(0, (len(spans), -1)).split([qkv.shape[1] - 2 * kv_heads, 2 * kv_heads], 2)
        if not spans[0].prefix_len:
            prompt_kv = kv
        else:
            kv = torch.cat([prompt_kv.expand(len(spans), -1, -1, -1), kv], 1)
        yield query, kv


def _mask(rows: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the additive mask of a sequence's last `rows` tokens over its keys."""
    positions = torch.arange(keys, device=device)
    distance = positions[keys - rows :, None] - positions
    visible = (distance >= 0) & (distance < window) if window else distance >= 0
    return torch.zeros(rows, keys, dtype=dtype, device=device).masked_fill_(~visible, -torch.inf)


@lru_cache(maxsize=16)
def _last_page_mask(keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The layers share this mask. For short sequences, building it takes a third as long as attending."""
    return _mask(PAGE_SIZE, keys, window, dtype, device)[:, None, None]


def _with_sinks(kv: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Append a key and a value of zeros, and extend the mask so that it gives that key the sink's logit."""
    shape = torch.broadcast_shapes(mask.shape, sinks.shape)
    return F.pad(kv, (0, 0, 0, 0, 0, 1)), torch.cat([mask.expand(shape), sinks.expand(*shape[:-1], 1)], -1)


def packed(qkv: Tensor, settings: AttentionSettings, packing: Packing) -> Tensor:
    """Compute causal attention over packed sequences, a batch of equally long spans at a time."""
    results = []
    for query, kv in _span_batches(qkv, settings.kv_heads, packing):
        rows, keys = query.shape[1], kv.shape[1]
        mask = None
        if rows < keys or keys > (settings.window or keys) or settings.sinks is not None:
            mask = _mask(rows, keys, settings.window, qkv.dtype, qkv.device)
            if settings.sinks is not None:
                kv, mask = _with_sinks(kv, mask, settings.sinks[None, :, None, None])
        key, value = kv.transpose(1, 2).chunk(2, 1)
        out = F.scaled_dot_product_attention(
            query.transpose(1, 2), key, value, mask,
            is_causal=mask is None, scale=settings.scale, enable_gqa=True,
        )  # fmt: skip
        results.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(results)


def _pages_read(page: int, window: int | None) -> slice:
    """Return the pages that any token of a page attends to."""
    return slice(first_page(page * PAGE_SIZE, window), page + 1)


def _rows_by_page(prefix_len: int, keys: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Split the tokens from position `prefix_len` on by page. Yield their rows, and the pages they read."""
    for start in range(prefix_len // PAGE_SIZE * PAGE_SIZE, keys, PAGE_SIZE):
        low, high = max(start, prefix_len), min(start + PAGE_SIZE, keys)
        yield slice(low - prefix_len, high - prefix_len), _pages_read(start // PAGE_SIZE, window)


def _token_by_token(query: Tensor, kv: Tensor, positions: Tensor, settings: AttentionSettings) -> Tensor:
    """Attend with each token as a batch entry, over whole pages, so that only its position sets its shape.

    `kv` has the pages of each token, or one set of pages for all. `positions` are in the last page.
    """
    page_mask = _last_page_mask(kv.shape[1], settings.window, query.dtype, query.device)
    mask = page_mask.index_select(0, positions % PAGE_SIZE)
    grouped_query = query.unflatten(1, (settings.kv_heads, -1))
    group = grouped_query.shape[2]
    # Context parallelism can split a group, which must then have the bits of the whole group.
    padding = (0, 0, 0, max(0, _MIN_QUERIES - group) if query.is_cpu else 0)
    if settings.sinks is not None:
        sinks = settings.sinks.detach().view(settings.kv_heads, -1, 1)
        kv, mask = _with_sinks(kv, mask, F.pad(sinks, padding))
    key, value = kv.expand(len(query), -1, -1, -1).transpose(1, 2).chunk(2, 1)
    if padding[-1]:
        grouped_query = F.pad(grouped_query, padding)
    out = F.scaled_dot_product_attention(grouped_query, key, value, mask, scale=settings.scale)
    return out[:, :, :group].flatten(1, 2)


def _may_attend_in_blocks(query: Tensor, settings: AttentionSettings) -> bool:
    """bfloat16 would hide a difference from the probe. A sink's gradient takes another of torch's kernels."""
    return query.is_cpu and query.dtype == torch.float32 and settings.sinks is None


def _block(queries: Tensor, kv: Tensor, offset: int, settings: AttentionSettings) -> Tensor:
    """Attend for a batch of sequences, with consecutive tokens from `offset` on in the last page of `kv`."""
    rows = queries.shape[1]
    before, after = offset % _MIN_QUERIES, -(offset + rows) % _MIN_QUERIES
    page_mask = _last_page_mask(kv.shape[1], settings.window, kv.dtype, kv.device)
    key, value = kv.transpose(1, 2).chunk(2, 1)
    out = F.scaled_dot_product_attention(
        F.pad(queries, (0, 0, 0, 0, before, after)).transpose(1, 2), key, value,
        page_mask[offset - before : offset + rows + after, 0, 0], scale=settings.scale, enable_gqa=True,
    )  # fmt: skip
    return out.transpose(1, 2)[:, before : before + rows]


@lru_cache
def _blocks_match_decoding(heads: int, kv_heads: int, head_dim: int) -> bool:
    """Test whether `_block` has the bits of `_token_by_token`, which no BLAS library promises."""
    settings, generator = AttentionSettings(kv_heads, head_dim**-0.5), torch.Generator().manual_seed(0)
    query = torch.randn(PAGE_SIZE, heads, head_dim, generator=generator)
    for keys in _PROBED_KEYS:
        kv = torch.randn(1, keys, 2 * kv_heads, head_dim, generator=generator)
        expected = _token_by_token(query, kv, torch.arange(PAGE_SIZE), settings)
        for rows in _PROBED_TOKENS:
            if not torch.equal(
                _block(query[None, -rows:], kv, PAGE_SIZE - rows, settings)[0], expected[-rows:]
            ):
                return False
    return True


def _packed_in_blocks(qkv: Tensor, settings: AttentionSettings, packing: Packing) -> Tensor:
    """Compute `packed` with a block for each page's tokens, over the same whole pages as decoding reads."""
    results = []
    for queries, kv in _span_batches(qkv, settings.kv_heads, packing):
        keys = kv.shape[1]
        prefix_len = keys - queries.shape[1]
        pages = F.pad(kv, (0, 0, 0, 0, 0, -keys % PAGE_SIZE)).unflatten(1, (-1, PAGE_SIZE))
        blocks = []
        for rows, read in _rows_by_page(prefix_len, keys, settings.window):
            offset = (prefix_len + rows.start) % PAGE_SIZE
            blocks.append(_block(queries[:, rows], pages[:, read].flatten(1, 2), offset, settings))
        results.append(torch.cat(blocks, 1).flatten(0, 1))
    return torch.cat(results)


def _page_by_page(
    query: Tensor, pages: Tensor, prefix_len: int, settings: AttentionSettings
) -> Iterator[Tensor]:
    """Attend as decoding does, for the tokens from position `prefix_len` on, a page of them at a time."""
    positions = prefix_len + torch.arange(len(query), device=query.device)
    for rows, read in _rows_by_page(prefix_len, prefix_len + len(query), settings.window):
        yield _token_by_token(query[rows], pages[read].flatten(0, 1)[None], positions[rows], settings)


def packed_exact(qkv: Tensor, settings: AttentionSettings, packing: Packing) -> Tensor:
    """Compute `packed`, with the same bits as `paged_decode`."""
    heads = qkv.shape[1] - 2 * settings.kv_heads
    if _may_attend_in_blocks(qkv, settings) and _blocks_match_decoding(
        heads, settings.kv_heads, qkv.shape[2]
    ):
        return _packed_in_blocks(qkv, settings, packing)
    results: list[Tensor] = []
    for queries, kv in _span_batches(qkv.detach(), settings.kv_heads, packing):
        rows, keys = queries.shape[1], kv.shape[1]
        padded = F.pad(kv, (0, 0, 0, 0, 0, -keys % PAGE_SIZE)).unflatten(1, (-1, PAGE_SIZE))
        for query, pages in zip(queries, padded, strict=True):
            results += _page_by_page(query, pages, keys - rows, settings)
    if not qkv.requires_grad:
        return torch.cat(results)
    # This adds zero, with the gradient of `packed`. Token by token, autograd would copy each token's keys.
    differentiable = packed(qkv, settings, packing)
    return torch.cat(results) + (differentiable - differentiable.detach())


def store_kv(qkv: Tensor, kv_heads: int, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    """Write the keys and values of `rows` to their `slots` in the KV cache."""
    cache[slots] = qkv[rows, -2 * kv_heads :]


def paged_decode(qkv: Tensor, settings: AttentionSettings, cache: Tensor, layout: DecodeLayout) -> Tensor:
    """Attend for the new tokens of each sequence, whose keys and values must be in the KV cache already."""
    query, positions = qkv[:, : -2 * settings.kv_heads], layout.positions.clamp(min=0).flatten()
    page_table = layout.page_table.repeat_interleave(layout.positions.shape[1], 0)
    pages = cache.unflatten(0, (-1, PAGE_SIZE))
    last_pages = positions // PAGE_SIZE
    result = query.new_empty(query.shape)
    for page in last_pages.unique().tolist():
        rows, read = (last_pages == page).nonzero()[:, 0], _pages_read(page, settings.window)
        kv = pages.index_select(0, page_table[rows, read].flatten()).view(len(rows), -1, *cache.shape[1:])
        result[rows] = _token_by_token(query[rows], kv, positions[rows], settings)
    return result


def paged_extend(
    qkv: Tensor, settings: AttentionSettings, cache: Tensor, page_table: Tensor, packing: Packing
) -> Tensor:
    """Attend for several new tokens of each sequence, with the same bits as `paged_decode`.

    The keys and values of the new tokens must be in the KV cache already.
    """
    results: list[Tensor] = []
    for span in packing.spans:
        page_ids = page_table[span.prompt_row, : pages_for(span.prefix_len + span.length)]
        pages = cache.unflatten(0, (-1, PAGE_SIZE)).index_select(0, page_ids)
        query = qkv[span.first_row : span.first_row + span.length, : -2 * settings.kv_heads]
        results += _page_by_page(query, pages, span.prefix_len, settings)
    return torch.cat(results)
