"""The host's schedule of decode attention, read as the kernel reads it."""

import numpy as np
import pytest

from rlctl.engine.kernels.split_kv import DecodedSequences, schedule


def pages_by_tile(tables):
    """Yield each tile's segments, with its reads as (page, entry, sequences)."""
    for (segment, read), (end_segment, end_read) in zip(tables.tiles[:-1], tables.tiles[1:], strict=True):
        reads = []
        for packed in tables.reads[read:end_read].tolist():
            count, first = packed >> 1 & 127, packed >> 8 & 32767
            reads.append((packed >> 39, packed >> 23 & 65535, range(first, first + count)))
        yield [tuple(pair) for pair in tables.segments[segment:end_segment].tolist()], reads


def batch(prefix_lens, groups, lengths):
    """Return sequences and their page table, in which a group shares its prefix's full pages."""
    entries = np.arange(max(lengths) // 64 + 2)
    owners = np.where(
        entries < prefix_lens[:, None] // 64,
        np.searchsorted(groups, groups)[:, None],
        np.arange(len(groups))[:, None],
    )
    return DecodedSequences(lengths, lengths + 15, groups, prefix_lens), (1 + owners * 1000 + entries).astype(
        np.int32
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_sequence_attends_once_and_in_order_to_each_of_its_pages(seed):
    rng = np.random.default_rng(seed)
    groups = np.sort(rng.integers(0, 6, rng.integers(1, 40)))
    prefix_lens = rng.integers(1, 2500, 6)[groups]
    seqs, table = batch(prefix_lens, groups, prefix_lens + rng.integers(0, 2000, len(groups)))
    window, lanes, most = rng.choice([None, 700]), rng.integers(1, 40), rng.integers(1, 9)
    tables = schedule(seqs, table, window, lanes, most)
    assert (
        tables.lanes[0] == 0 and tables.lanes[-1] == len(tables.tiles) - 1 and len(tables.lanes) == lanes + 1
    )

    attended = {}
    for segments, reads in pages_by_tile(tables):
        assert len(segments) <= most and not attended.keys() & set(segments)
        for seq, split in segments:
            attended[seq, split] = [
                page for page, entry, rows in reads if seq in rows and entry // 16 == split
            ]
    for seq, (first, last, *_) in enumerate(zip(*seqs, strict=True)):
        pages = [page for key in sorted(attended) if key[0] == seq for page in attended[key]]
        assert pages == table[seq, max(0, first - 699) // 64 if window else 0 : last // 64 + 1].tolist()


def test_a_groups_prompt_is_read_once_and_a_long_sequence_by_many_lanes():
    groups = np.repeat(np.arange(4), 8)
    tables = schedule(*batch(np.full(32, 640), groups, np.full(32, 700)), None, lanes=4, tile_segments=32)
    assert len(tables.reads) == 4 * (10 + 8 * 2)

    tables = schedule(
        *batch(np.array([64]), np.array([0]), np.array([8 * 1024 - 16])), None, lanes=8, tile_segments=32
    )
    assert np.diff(tables.tiles[tables.lanes, 1]).tolist() == [16] * 8
