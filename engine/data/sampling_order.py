"""The order in which rows are drawn: a function of seed and position, so a run can resume anywhere."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from rlctl.engine.common.trajectory import keyed_bits

_HALF = Fraction(1, 2)


def _order(rows: int, *key: object) -> NDArray[np.intp]:
    return np.argsort(keyed_bits(rows, *key), kind="stable")


_epoch_order = lru_cache(maxsize=2)(_order)


def evenly(rows: int, start: int, seed: int | None) -> Iterator[int]:
    """Every epoch has each row once. With no seed, in file order."""
    for position in count(start):
        epoch, at = divmod(position, rows)
        yield at if seed is None else int(_epoch_order(rows, seed, "shuffle", epoch)[at])


class SamplingOrder:
    """Parts that lie one after another, of which each gets its weight's share of the draws.

    A part goes through all of its rows before it repeats one.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        total = sum(map(Fraction, weights))
        self._sizes, self._shares = sizes, [Fraction(weight) / total for weight in weights]
        self._firsts = [sum(sizes[:part]) for part in range(len(sizes))]
        self._orders: dict[int, tuple[tuple[int, int], NDArray[np.intp]]] = {}

    def rows(self, start: int, seed: int | None) -> Iterator[int]:
        for part, draw in self._turns(start):
            lap, at = divmod(draw, self._sizes[part])
            yield self._firsts[part] + (at if seed is None else int(self._lap(part, seed, lap)[at]))

    def _lap(self, part: int, seed: int, lap: int) -> NDArray[np.intp]:
        if part not in self._orders or self._orders[part][0] != (seed, lap):
            self._orders[part] = (seed, lap), _order(self._sizes[part], seed, "mixture", part, lap)
        return self._orders[part][1]

    def _turns(self, start: int) -> Iterator[tuple[int, int]]:
        """A part's draw number n is due at the time (n + 1/2) / share, and the earliest comes first."""

        def due(part: int, first: int) -> Iterator[tuple[Fraction, int, int]]:
            return (((draw + _HALF) / self._shares[part], part, draw) for draw in count(first))

        # At this time at most `start` draws have been made, and nearly as many.
        time = max(0, start - len(self._shares))
        made = [math.floor(time * share + _HALF) for share in self._shares]
        merged = heapq.merge(*(due(part, first) for part, first in enumerate(made)))
        return ((part, draw) for _, part, draw in islice(merged, start - sum(made), None))
