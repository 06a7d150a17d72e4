"""The order in which rows are drawn. It depends only on seed and position, so a run can resume anywhere."""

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


def _permutation(size: int, *key: object) -> NDArray[np.intp]:
    return np.argsort(keyed_bits(size, *key), kind="stable")


_cached_permutation = lru_cache(maxsize=2)(_permutation)


def uniform(size: int, start: int, seed: int | None) -> Iterator[int]:
    """Yield row indices, each once per epoch. With no seed, they come in file order."""
    for position in count(start):
        epoch, index = divmod(position, size)
        yield index if seed is None else int(_cached_permutation(size, seed, "shuffle", epoch)[index])


class DataMix:
    """Interleaves datasets that are stored one after another, each with its weight's share of the draws.

    Each dataset has its own epochs: it goes through all of its rows before it repeats one.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        total = sum(map(Fraction, weights))
        self._sizes = sizes
        self._shares = [Fraction(weight) / total for weight in weights]
        self._offsets = [sum(sizes[:dataset]) for dataset in range(len(sizes))]
        self._permutations = [lru_cache(maxsize=1)(_permutation) for _ in sizes]

    def rows(self, start: int, seed: int | None) -> Iterator[int]:
        for _, dataset, draw in self._schedule(start):
            size = self._sizes[dataset]
            epoch, index = divmod(draw, size)
            if seed is not None:
                index = int(self._permutations[dataset](size, seed, "mixture", dataset, epoch)[index])
            yield self._offsets[dataset] + index

    def _schedule(self, start: int) -> Iterator[tuple[Fraction, int, int]]:
        """Yield (time, dataset, draw) in order of time. A dataset's draw n is due at (n + 1/2) / share."""

        def due(dataset: int, first: int) -> Iterator[tuple[Fraction, int, int]]:
            return (((draw + _HALF) / self._shares[dataset], dataset, draw) for draw in count(first))

        # At this time at most `start` draws have been made, and nearly as many.
        time = max(0, start - len(self._shares))
        drawn = [math.floor(time * share + _HALF) for share in self._shares]
        merged = heapq.merge(*(due(dataset, first) for dataset, first in enumerate(drawn)))
        return islice(merged, start - sum(drawn), None)
