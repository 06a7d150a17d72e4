"""Works out, on the host, where in the cache the results of a prefill go."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlctl.engine.inference.native.page_allocator import PoolKind
from rlctl.engine.inference.native.sequence import Sequence
from rlctl.engine.kernels.attention import PAGE_SIZE

Indices = NDArray[np.int64]


class PackedSequence(NamedTuple):
    """Where a sequence's tokens are in a packed row."""

    seq: Sequence
    first_position: int
    rows: Indices
    """The row of each token, from `first_position` on."""
    last_span: int


def cache_writes(packed: list[PackedSequence], pool: int, kind: PoolKind) -> tuple[Indices, Indices]:
    """Return the sources and the slots of a pool's `Writes`.

    A shared page is written once, and a page behind a sliding window not at all. A group's last, partial page
    and its state are written for each sequence.
    """
    if kind.is_state:
        spans = [item.last_span for item in packed]
        return np.array(spans), np.array([item.seq.pages[pool][0] for item in packed])
    rows, slots = [], []
    written = {0}
    for item in packed:
        table = item.seq.pages[pool]
        positions = np.arange(item.first_position, item.first_position + len(item.rows))
        entries = positions // PAGE_SIZE
        is_new = np.array([page not in written for page in table])[entries]
        written.update(table)
        rows.append(item.rows[is_new])
        slots.append((np.array(table)[entries] * PAGE_SIZE + positions % PAGE_SIZE)[is_new])
    return np.concatenate(rows), np.concatenate(slots)
