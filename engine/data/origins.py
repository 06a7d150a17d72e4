"""Records where a row comes from, and which columns the rows have between them."""

import re
from collections.abc import Iterable, Sequence
from os.path import commonpath
from pathlib import PurePosixPath
from typing import NamedTuple

from rlctl.engine.data.readers.rows import Row
from rlctl.rewards.types import Origin, RewardInput

MAX_LOGGED_SOURCES = 100
OTHER_SOURCES = "other"
_MAX_NAME_LENGTH = 128
_MAX_SHARED_COLUMNS = 1024
_EXTENSION = re.compile(r"(?<=[^/])\.(jsonl?|ndjson|parquet|csv|tsv|xlsx)(\.gz)?$", re.IGNORECASE)


class PlacedRow(NamedTuple):
    """A row for a trial of the rewards, with an empty response."""

    place: str
    sample: RewardInput


class Item(NamedTuple):
    """An item of `data.train` or `data.eval`."""

    entry: str = ""
    eval_set: str = ""
    logged_as: str = ""
    """The item's name in metrics. It is empty if the item needs no metric of its own."""

    def origin_of(self, row: Row) -> Origin:
        """A file's name without its extension yields to a `data_source`, which may be the same word."""
        value = row.label("data_source")
        data_source = str(value) if isinstance(value, str | int) else ""
        short = "" if data_source else _EXTENSION.sub("", self.entry)
        sources = dict.fromkeys(filter(None, (data_source, self.eval_set, self.entry, short)))
        return Origin(list(sources), (data_source or self.logged_as)[:_MAX_NAME_LENGTH])


def items_of(entries: Sequence[str], eval_sets: Sequence[str]) -> list[Item]:
    """Name each item by as much of its path as tells the items apart."""
    folders = [str(PurePosixPath(entry).parent) for entry in entries if entry.startswith("/")]
    shared = commonpath(folders).rstrip("/") + "/" if folders else ""
    items = []
    for entry, eval_set in zip(entries, eval_sets, strict=True):
        has_metric = len(entries) > 1 and not eval_set  # a named set has its own metrics
        items.append(
            Item(entry, eval_set, _EXTENSION.sub("", entry.removeprefix(shared)) if has_metric else "")
        )
    return items


def add_column_names(known: dict[str, None], names: Iterable[str]) -> None:
    """Add a row's columns to an ordered set. Beyond the limit, only the rows that have a column pass it."""
    if len(known) < _MAX_SHARED_COLUMNS:
        known |= dict.fromkeys(names)
