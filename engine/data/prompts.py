"""A run's own copy of its prompts, as token ids in an Arrow file, and the order in which they are drawn."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow

from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import sampling_order
from rlctl.rewards.types import Truth
from rlctl.run.events import Segment

_TEXT = pyarrow.large_string()
_SCHEMA = pyarrow.schema(
    {"row": pyarrow.int64(), "entry": pyarrow.int32(), "tokens": pyarrow.large_list(pyarrow.int32())}
    | {"truth": _TEXT, "chat": _TEXT, "columns": _TEXT, "episodes": pyarrow.large_binary()},
    metadata={"rlctl_format": "1"},
)
_ABSENT = {"chat": "[[], null]", "columns": "{}", "episodes": msgspec.msgpack.encode([])}  # from older files
_JSON = json.JSONEncoder(default=str)

Episode = list[Segment]


@dataclass(frozen=True)
class Prompt:
    row: int
    tokens: list[int]
    truth: Truth
    messages: Messages = field(default_factory=list)
    """What `tokens` were made from, with `tools`."""
    tools: list[Any] | None = None
    columns: dict[str, str] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    """What the row itself gives to train on. A pair is the chosen one, then the rejected."""
    entry: int = 0
    """Which item of the recipe's list of data it comes from."""


def _stored(one: Prompt) -> dict[str, Any]:
    texts = {"truth": one.truth, "chat": [one.messages, one.tools], "columns": one.columns}
    plain = {"row": one.row, "entry": one.entry, "tokens": one.tokens}
    return (
        plain
        | {"episodes": msgspec.msgpack.encode(one.episodes)}
        | {name: _JSON.encode(value) for name, value in texts.items()}
    )


@contextmanager
def writing(path: Path, weights: Sequence[float] = ()) -> Iterator[Callable[[Iterable[Prompt]], None]]:
    """Gives a function that appends prompts. With `weights`, one for each entry, they come entry by entry."""
    schema = _SCHEMA.with_metadata(_SCHEMA.metadata | {b"weights": json.dumps(weights)})
    with pyarrow.ipc.new_file(str(path), schema) as file:

        def append(prompts: Iterable[Prompt]) -> None:
            rows = map(_stored, prompts)
            while batch := list(islice(rows, 1024)):
                file.write(pyarrow.RecordBatch.from_pylist(batch, _SCHEMA))

        yield append


class Prompts:
    def __init__(self, path: Path) -> None:
        self._table = pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Prompt:
        fields = _ABSENT | self._table.slice(index, 1).to_pylist()[0]
        truth, (messages, tools), columns = (
            json.loads(fields[name]) for name in ("truth", "chat", "columns")
        )
        episodes = msgspec.msgpack.decode(fields["episodes"], type=list[Episode])
        row, entry = fields["row"], fields.get("entry", 0)
        return Prompt(row, fields["tokens"], Truth(*truth), messages, tools, columns, episodes, entry)

    def values(self, column: str) -> dict[str, int]:
        """Each value of a column that was kept, with the first row that has it."""
        firsts = self._table.group_by("columns").aggregate([("row", "min")]).sort_by("row_min").to_pylist()
        found: dict[str, int] = {}
        for one in firsts:
            found.setdefault(json.loads(one["columns"])[column], one["row_min"])
        return found

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def draw(self, start: int, count: int, seed: int | None) -> list[Prompt]:
        """Part of an endless stream. With no seed, each entry's rows come in file order."""
        rows = (
            self._mixture.rows(start, seed)
            if self._mixture
            else sampling_order.evenly(len(self), start, seed)
        )
        return [self[index] for index in islice(rows, count)]

    @cached_property
    def _mixture(self) -> sampling_order.SamplingOrder | None:
        weights = json.loads(self._table.schema.metadata.get(b"weights", "[]"))
        if len(weights) < 2:
            return None
        return sampling_order.SamplingOrder(np.bincount(self._table["entry"].to_numpy()).tolist(), weights)
