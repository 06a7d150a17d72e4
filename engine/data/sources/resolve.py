"""Expands a recipe's entries into data sources: paths, globs, folders, sheets, generated and hub datasets."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlctl.engine.data.builtin import BUILTIN
from rlctl.engine.data.readers import limits
from rlctl.engine.data.readers.rows import DataSource
from rlctl.engine.data.sources import gym, hub, layouts
from rlctl.errors import BadInput, explaining_files

_SHEET = re.compile(r"(.*\.xlsx)#([^/]+)", re.IGNORECASE)
_NAMES_SHOWN = 3
_UNREAD_FORMAT = re.compile(
    r"\.(arrow|feather|orc|avro|xls|xlsm|xlsb|ods|(jsonl?|ndjson|csv|tsv|parquet)\.(zst|zstd|bz2|xz|lz4|zip))$",
    re.IGNORECASE,
)
_NAME_THE_FILES = "Name the files that you mean, or give a glob of them."


def expand(key: str, entries: Sequence[str]) -> list[DataSource]:
    """Return the sources that the entries of a recipe key name, in order."""
    sources = []
    generated = gym.generate(key, entries)
    with explaining_files():
        for index, entry in enumerate(entries):
            for source in [replace(generated[entry])] if entry in generated else _expand_entry(key, entry):
                if source.path:
                    limits.check_file(source.name, source.path)
                source.entry = index
                sources.append(source)
    return sources


def _expand_entry(key: str, entry: str) -> list[DataSource]:
    if entry.startswith("builtin:"):
        if entry not in BUILTIN:
            raise BadInput(key, f"there is no {entry}", f"Use one of: {', '.join(BUILTIN)}.")
        return [DataSource(entry)]
    if entry.startswith("hf:"):
        return hub.fetch(key, entry, "test" if key == "data.eval" else "train")
    with_sheet = None if Path(entry).exists() else _SHEET.fullmatch(entry)
    pattern, sheet = with_sheet.groups() if with_sheet else (entry, "")
    matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    sources: dict[str, DataSource] = {}  # `**` matches a folder and its files too
    for path in map(Path, matches):
        if path.is_dir():
            sources |= {source.name: source for source in _expand_folder(key, path)}
        elif path.is_file() and not path.name.startswith("~$"):  # Excel's lock on a workbook that is open
            name = f"{path}#{sheet}" if sheet else str(path)
            sources[name] = DataSource(name, path, sheet)
    if not sources:
        cause = f"there is no file {entry}"
        fix = "Check the path. It starts at the recipe's folder, or at the current one with --set."
        if Path(pattern).is_dir():
            cause, fix = f"the folder {entry} has no data files", "Give JSON, Parquet, CSV, TSV or xlsx."
        elif not Path(pattern).suffix and not Path(pattern).parent.exists():
            fix += " A dataset on the Hub is written hf:ORG/NAME."
        raise BadInput(key, cause, fix)
    return list(sources.values())


def _expand_folder(key: str, folder: Path) -> list[DataSource]:
    """Return the data files of a folder, at any depth. They must all belong to one split."""
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207 (it follows links)
    names = [name for name in names if not (folder / name).is_dir() and not layouts.is_hidden(name)]
    data = [name for name in names if layouts.is_data(name)]
    splits = _first_of_each_split(data, trains=key not in ("data.eval", "FILE"))
    if len(splits) > 1:
        cause = f"{folder} holds more than one split: {splits[0]} and {splits[1]}"
        raise BadInput(key, cause, _NAME_THE_FILES)
    sources = [DataSource(str(folder / name), folder / name) for name in data]
    others = [name for name in names if not layouts.is_data(name) and not name.lower().endswith(".md")]
    if not sources:
        return []
    if others:
        shown = ", ".join(others[:_NAMES_SHOWN])
        sources[0].notes.append(f"{folder}: {len(others)} of its files were not read as data: {shown}")
    _require_each_row_once(key, folder, data, others)
    return sources


def _require_each_row_once(key: str, folder: Path, data: list[str], others: list[str]) -> None:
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
