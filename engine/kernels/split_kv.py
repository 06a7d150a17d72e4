"""Divides the attention of a decode launch among the GPU's programs, on the host.

Keys are split at fixed positions, so that a few long sequences can fill a GPU. The trainer splits at the same
positions, and merges the splits in the same order.

A *segment* is one split of one sequence. A tile of queries holds several segments, and reads their pages in
one loop, with each page masked for the rows that it does not belong to. So a page of a group's prompt is read
once for the tile, and the loads do not pause between two sequences. A *lane* is a run of tiles, which one
program for each KV head works through. The lanes have about as many pages each.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlctl.engine.kernels.attention import PAGE_SIZE

Integers = NDArray[np.int64]

SPLIT_SIZE = 1024
"""The keys in a split. Changing this changes the rounding of every longer sequence."""
READ_BITS = (1, 7, 15, 16, 23)
"""A read has, from its lowest bit on: whether the page is in a shared prefix, how many sequences attend to
the page, the first of those sequences, the page's entry in the page table, and the page. One load for all
five makes a small batch's step 4% faster."""


class DecodedSequences(NamedTuple):
    """The sequences of a decode launch. The members of a group are adjacent."""

    first_positions: Integers
    last_positions: Integers
    """All of the launch's input tokens lie between these two positions."""
    groups: Integers
    prefix_lens: Integers
    """How many of a sequence's first keys equal those of the rest of its group."""


class Schedule(NamedTuple):
    """Tables that the kernel reads by position."""

    lanes: NDArray[np.int32]
    """Each lane's first tile, and then the number of tiles."""
    tiles: NDArray[np.int32]
    """Each tile's first segment and first read, and then the numbers of segments and reads."""
    segments: NDArray[np.int32]
    """Each segment's sequence and split."""
    reads: Integers
    """The pages that the tiles read, each as the bit fields of `READ_BITS`."""


def splits_for(tokens: int) -> int:
    return -(-tokens // SPLIT_SIZE)


def partial_floats(heads: int, head_dim: int) -> int:
    """Return the floats that a token needs for one split: each head's values, maximum and denominator."""
    return heads * (head_dim + 4)  # the padding keeps each head aligned to 16 bytes


def _runs(is_first: NDArray[np.bool_]) -> tuple[Integers, Integers]:
    """Return the start and the end of the run that each element is in."""
    starts, run = np.flatnonzero(is_first), is_first.cumsum() - 1
    return starts[run], np.r_[starts[1:], len(is_first)][run]


def _changes(values: Integers) -> NDArray[np.bool_]:
    return np.append(True, values[1:] != values[:-1])


def schedule(
    seqs: DecodedSequences, page_table: NDArray[np.int32], window: int | None, lanes: int, tile_segments: int
) -> Schedule:
    """Schedule a layer's reads, with at most `tile_segments` segments in a tile.

    With a sliding window, nothing is shared, because another sequence may have freed its pages.
    """
    leaders, group_ends = _runs(_changes(seqs.groups))
    prefix_lens = seqs.prefix_lens * (window is None)
    first_keys = np.maximum(seqs.first_positions - window + 1, 0) if window else np.zeros_like(leaders)

    # Each segment has the entries of its page table from `low` to `high`, and shares those below `shared`.
    split_pages = SPLIT_SIZE // PAGE_SIZE
    starts = np.arange(splits_for(seqs.last_positions.max() + 1))[:, None] * split_pages
    lows = np.maximum(starts, first_keys // PAGE_SIZE)
    highs = np.minimum(starts + split_pages, seqs.last_positions // PAGE_SIZE + 1)
    split, seq = np.nonzero(lows < highs)
    low, high = lows[split, seq], highs[split, seq]
    shared = (prefix_lens[seq] // PAGE_SIZE).clip(low, high)

    pages = high - shared + (shared - low) / np.minimum(group_ends - leaders, tile_segments)[seq]
    lane = ((pages.cumsum() - pages / 2) * lanes / pages.sum()).astype(np.int64)
    segment = np.arange(len(seq))
    starts_tile = (segment - _runs(_changes(lane))[0]) % tile_segments == 0
    starts_sharing = starts_tile | _changes(split) | _changes(leaders[seq])

    first = np.where(starts_sharing, low, shared)
    counts = high - first
    reader = np.repeat(segment, counts)
    entry = np.arange(len(reader)) + (high - counts.cumsum())[reader]
    owner = seq[reader]
    is_shared = entry < shared[reader]
    readers = np.where(is_shared, _runs(starts_sharing)[1][reader] - reader, 1)

    first_segments = np.r_[segment[starts_tile], len(seq)]
    return Schedule(
        np.searchsorted(lane[starts_tile], np.arange(lanes + 1)).astype(np.int32),
        np.stack([first_segments, np.r_[0, counts.cumsum()][first_segments]], 1).astype(np.int32),
        np.stack([seq, split], 1).astype(np.int32),
        _pack_reads(is_shared, readers, owner, entry, page_table[owner, entry]),
    )


def _pack_reads(*fields: NDArray[Any]) -> Integers:
    """Raises ValueError if a field does not fit in its bits."""
    sizes = [2**bits for bits in READ_BITS]
    packed = np.ravel_multi_index(fields, sizes, order="F")
    return packed.astype(np.int64)
