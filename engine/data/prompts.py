"""A run's own copy of its tokenized prompts, in a memory-mapped Arrow file."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow

from rlctl.engine.common.trajectory import Messages, Trajectory
from rlctl.engine.data.sampling_order import DataMix, uniform
from rlctl.rewards.types import Origin, Truth
from rlctl.run.events import Segment

_TEXT = pyarrow.large_string()
_SCHEMA = pyarrow.schema(
    {"row": pyarrow.int64(), "entry": pyarrow.int32(), "tokens": pyarrow.large_list(pyarrow.int32())}
    | {"truth": _TEXT, "chat": _TEXT, "columns": _TEXT, "episodes": pyarrow.large_binary(), "fields": _TEXT}
    | {"eval_set": _TEXT, "origin": _TEXT},
    metadata={"rlctl_format": "1"},
)
_BATCH_ROWS = 1024
_JSON = json.JSONEncoder(default=str)
_Item = TypeVar("_Item")

Episode = list[Segment]


@dataclass(frozen=True)
class Prompt:
    row: int
    tokens: list[int]
    """Empty if the prompt is made during the episode, by an agent or from an environment's observation."""
    truth: Truth
    messages: Messages = field(default_factory=list)
    """The messages that were rendered, with `tools`, into `tokens`."""
    tools: list[Any] | None = None
    columns: dict[str, str] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    """The row's supervised sequences. A preference pair has the chosen one first, then the rejected."""
    entry: int = 0
    """The index of the item in the recipe's list of data that the row comes from."""
    fields: dict[str, Any] = field(default_factory=dict)
    """For an agent, the row as its file has it, in JSON values."""

    def as_played(self, episode: Trajectory) -> "Prompt":
        """Give an agent's row its episode's first prompt. A row's own messages stay, for judges to read."""
        if not (episode.agent and episode.segments):
            return self
        return replace(self, tokens=episode.prompt, messages=self.messages or episode.agent.first_messages)

    is_seeded: bool = False
    """Whether the row is empty, for lack of a data file, so that the task comes from the seed alone."""
    eval_set: str = ""
    """The name of the row's evaluation set, if `data.eval` is a table."""
    origin: Origin = field(default_factory=Origin)


def batched(items: Iterator[_Item], size: int) -> Iterator[list[_Item]]:
    """Yield lists of up to `size` items. Python 3.11 has no `itertools.batched`."""
    return iter(lambda: list(islice(items, size)), [])


def _to_record(prompt: Prompt) -> dict[str, Any]:
    return {
        "row": prompt.row,
        "entry": prompt.entry,
        "tokens": prompt.tokens,
        "truth": _JSON.encode(prompt.truth),
        "chat": _JSON.encode([prompt.messages, prompt.tools]),
        "columns": _JSON.encode(prompt.columns),
        "episodes": msgspec.msgpack.encode(prompt.episodes),
        "fields": _JSON.encode(prompt.fields),
        "eval_set": prompt.eval_set,
        "origin": _JSON.encode(prompt.origin),
    }


@contextmanager
def open_writer(
    path: Path, weights: Sequence[float] = (), *, is_seeded: bool = False
) -> Iterator[Callable[[Iterable[Prompt]], None]]:
    """Yield a function that appends prompts. With `weights`, the prompts must be ordered by entry."""
    metadata = {b"weights": json.dumps(weights), b"seeded": json.dumps(is_seeded)}
    schema = _SCHEMA.with_metadata(_SCHEMA.metadata | metadata)
    with pyarrow.ipc.new_file(str(path), schema) as file:

        def append(prompts: Iterable[Prompt]) -> None:
            for batch in batched(map(_to_record, prompts), _BATCH_ROWS):
                file.write(pyarrow.RecordBatch.from_pylist(batch, _SCHEMA))

        yield append


class Prompts:
    def __init__(self, path: Path) -> None:
        self._table = pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()
        self.is_seeded = self._table.schema.metadata.get(b"seeded") == b"true"

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Prompt:
        record = self._table.slice(index, 1).to_pylist()[0]
        truth = Truth(*json.loads(record["truth"]))
        messages, tools = json.loads(record["chat"])
        columns = json.loads(record["columns"])
        episodes = msgspec.msgpack.decode(record["episodes"], type=list[Episode])
        fields = json.loads(record.get("fields", "{}"))  # the files of 0.1.0 lack this column
        row, tokens, entry = record["row"], record["tokens"], record["entry"]
        return Prompt(
            *(row, tokens, truth, messages, tools, columns, episodes, entry, fields, self.is_seeded),
            eval_set=record.get("eval_set", ""),
            origin=Origin(*json.loads(record.get("origin", "[]"))),
        )

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def values(self, column: str) -> dict[str, int]:
        """Map each distinct value of a stored column to the first row that has the value."""
        groups = self._table.group_by("columns").aggregate([("row", "min")]).sort_by("row_min")
        first_rows: dict[str, int] = {}
        for group in groups.to_pylist():
            value = json.loads(group["columns"]).get(column)  # an evaluation set may lack the column
            if value is not None:
                first_rows.setdefault(value, group["row_min"])
        return first_rows

    def draw(self, start: int, count: int, seed: int | None) -> list[Prompt]:
        """Return a slice of the endless stream of prompts. With no seed, each entry is in file order."""
        if self.is_seeded:  # each draw is a new task, so it has a number of its own
            return [replace(self[0], row=row) for row in range(start + 1, start + count + 1)]
        indices = self._mix.rows(start, seed) if self._mix else uniform(len(self), start, seed)
        return [self[index] for index in islice(indices, count)]

    @cached_property
    def _mix(self) -> DataMix | None:
        weights = json.loads(self._table.schema.metadata[b"weights"])
        if len(weights) < 2:
            return None
        return DataMix(np.bincount(self._table["entry"].to_numpy()).tolist(), weights)
