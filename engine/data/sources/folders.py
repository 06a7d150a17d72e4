"""Chooses the data files of a folder, on this machine or in a remote store, from the names of its files."""

import re
from collections.abc import Iterable

from rlctl.engine.data.sources import layouts
from rlctl.errors import BadInput

_NAMES_SHOWN = 3
_UNREAD_FORMAT = re.compile(
    r"\.(arrow|feather|orc|avro|xls|xlsm|xlsb|ods|(jsonl?|ndjson|csv|tsv|parquet)\.(zst|zstd|bz2|xz|lz4|zip))$",
    re.IGNORECASE,
)
_NAME_THE_FILES = "Name the files that you mean, or give a glob of them."


def choose(key: str, folder: str, files: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the data files among a folder's files, and notes on the rest. They must all be of one split."""
    names = [name for name in sorted(files) if not layouts.is_hidden(name)]
    data = [name for name in names if layouts.is_data(name)]
    splits = _first_of_each_split(data, trains=key not in ("data.eval", "FILE"))
    if len(splits) > 1:
        cause = f"{folder} holds more than one split: {splits[0]} and {splits[1]}"
        raise BadInput(key, cause, _NAME_THE_FILES)
    if not data:
        return [], []
    others = [name for name in names if not layouts.is_data(name) and not name.lower().endswith(".md")]
    _require_each_row_once(key, folder, data, others)
    shown = ", ".join(others[:_NAMES_SHOWN])
    return data, [f"{folder}: {len(others)} of its files were not read as data: {shown}"] if others else []


def _require_each_row_once(key: str, folder: str, data: list[str], others: list[str]) -> None:
    """Refuse a folder whose rows would be read twice, or left out because their format is not read."""
    by_stem: dict[str, str] = {}
    for name in data:
        first = by_stem.setdefault(layouts.stem(name), name)
        if first != name:
            raise BadInput(key, f"{folder} holds {first} and {name}, which may be copies", _NAME_THE_FILES)
    for name in others:
        unread = _UNREAD_FORMAT.search(name)
        if unread and name[: unread.start()] not in by_stem:
            cause = f"{folder} holds {name}, whose format is not read, so its rows would be left out"
            raise BadInput(key, cause, "Save it as Parquet or JSONL, or name the files that you mean.")


def _first_of_each_split(names: list[str], *, trains: bool) -> list[str]:
    """Return a file of each split, by a keyword anywhere in its path. With `trains`, none means `train`."""
    flat = {name.lower().replace("/", "-"): name for name in names}
    splits = layouts.splits_by_keyword(list(flat))
    if trains:
        named = {name for members in splits.values() for name in members}
        splits = {"train": [name for name in flat if name not in named]} | splits
    return list(dict.fromkeys(flat[members[0]] for members in splits.values() if members))
