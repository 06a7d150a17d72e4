"""Captures the decode step as CUDA graphs of a few sizes, and chooses one for a batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rlctl.engine.devices import Device
from rlctl.engine.kernels.matmul import MIN_ROWS
from rlctl.engine.parallel.replica import ONE_RANK, Replica


class StepKind(NamedTuple):
    """Decode steps of one kind launch the same kernels."""

    width: int
    """The inputs of each sequence: its last token, and its drafts."""
    truncates: bool
    """Whether any sequence samples with top-k, top-p or min-p."""


def graph_rows(batch_size: int, width: int) -> int:
    """Round up to the rows of a graph: a power of two up to 32, and then 48, 64, 96, 128 and so on."""
    rows = max(batch_size, MIN_ROWS // width)
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if power > 32 and rows <= power * 3 // 4 else power


class DecodeGraphs:
    def __init__(self, device: Device, replica: Replica = ONE_RANK) -> None:
        self._device, self._replica = device, replica
        self._graphs: dict[StepKind, dict[int, Callable[[], None]]] = {}

    def has(self, kind: StepKind) -> bool:
        return kind in self._graphs

    def capture(self, step: Callable[[int, StepKind], None], kind: StepKind, batch_size: int) -> None:
        """Capture `step(rows, kind)` for all batches up to a size. The step runs, so rows must be padding.

        `step` is not kept: a reference cycle through its owner would keep a dropped sampler's KV cache alive.

        A graph that is much slower than a larger one is dropped: without split-K, cuBLASLt has been seen to
        take ten times as long for 16 rows as for more.
        """
        graphs, fastest = {}, math.inf
        sizes = {graph_rows(size, kind.width) for size in range(1, batch_size + 1)}
        for rows in sorted(sizes, reverse=True):
            replay = self._device.capture_graph(partial(step, rows, kind))
            (seconds,) = self._replica.largest(self._device.best_seconds(replay))
            if seconds < 1.2 * fastest:
                graphs[rows] = replay
                fastest = min(fastest, seconds)
        self._graphs[kind] = graphs

    def smallest(self, batch_size: int, kind: StepKind) -> tuple[int, Callable[[], None]]:
        """Return the rows of the smallest graph that fits a batch, and a function that replays the graph."""
        rows = min(rows for rows in self._graphs[kind] if rows >= batch_size)
        return rows, self._graphs[kind][rows]
