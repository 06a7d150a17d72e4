"""A run's own copy of its prompts, as token ids in an Arrow file, and the order in which they are drawn."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow
from numpy.typing import NDArray

from rlctl.engine.rewards.graders import Truth
from rlctl.engine.trajectory import keyed_bits

_SCHEMA = pyarrow.schema(
    {"row": pyarrow.int64(), "tokens": pyarrow.large_list(pyarrow.int32()), "truth": pyarrow.large_string()},
    metadata={"rlctl_format": "1"},
)


@dataclass(frozen=True)
class Prompt:
    row: int
    tokens: list[int]
    truth: Truth


def write(path: Path, prompts: Iterable[Prompt]) -> None:
    rows = (
        {"row": one.row, "tokens": one.tokens, "truth": json.dumps(one.truth, default=str)} for one in prompts
    )
    with pyarrow.ipc.new_file(str(path), _SCHEMA) as file:
        while batch := list(islice(rows, 4096)):
            file.write(pyarrow.RecordBatch.from_pylist(batch, _SCHEMA))


class Prompts:
    def __init__(self, path: Path) -> None:
        self._table = pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Prompt:
        (fields,) = self._table.slice(index, 1).to_pylist()
        return Prompt(fields["row"], fields["tokens"], Truth(*json.loads(fields["truth"])))

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def draw(self, start: int, count: int, seed: int | None) -> list[Prompt]:
        """Part of an endless stream, in which every epoch has each row once. With no seed, in file order."""
        places = (divmod(position, len(self)) for position in range(start, start + count))
        return [self[at if seed is None else int(_order(seed, epoch, len(self))[at])] for epoch, at in places]


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> NDArray[np.intp]:
    return np.argsort(keyed_bits(rows, seed, "shuffle", epoch), kind="stable")
