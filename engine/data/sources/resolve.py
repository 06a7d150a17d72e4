"""From what a recipe names to files: paths, globs, folders, sheets, built-in sets and hub data sets."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from rlctl.engine.data.builtin import BUILTIN
from rlctl.engine.data.readers import limits
from rlctl.engine.data.readers.rows import DataSource
from rlctl.engine.data.sources import hub, layouts
from rlctl.errors import BadInput, explaining_files

_SHEET = re.compile(r"(.*\.xlsx)#([^/]+)", re.IGNORECASE)
_NAMES_SHOWN = 3
_UNREAD_FORMAT = re.compile(
    r"\.(arrow|feather|orc|avro|xls|xlsm|xlsb|ods|(jsonl?|ndjson|csv|tsv|parquet)\.(zst|zstd|bz2|xz|lz4|zip))$",
    re.IGNORECASE,
)
_NAME_THE_FILES = "Name the files that you mean, or give a glob of them."


def expand(key: str, entries: Sequence[str]) -> list[DataSource]:
    """The sources that a recipe key names, in its order."""
    sources = []
    with explaining_files():
        for index, entry in enumerate(entries):
            for source in _expand(key, entry):
                if source.path:
                    limits.measure(source.name, source.path)
                source.entry = index
                sources.append(source)
    return sources


def _expand(key: str, entry: str) -> list[DataSource]:
    if entry.startswith("builtin:"):
        if entry not in BUILTIN:
            raise BadInput(key, f"there is no {entry}", f"Use one of: {', '.join(BUILTIN)}.")
        return [DataSource(entry)]
    if entry.startswith("hf:"):
        return hub.fetch(key, entry, "test" if key == "data.eval" else "train")
    named = None if Path(entry).exists() else _SHEET.fullmatch(entry)
    pattern, sheet = named.groups() if named else (entry, "")
    matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    found: dict[str, DataSource] = {}  # `**` matches a folder and its files too
    for path in map(Path, matches):
        if path.is_dir():
            found |= {source.name: source for source in _folder(key, path)}
        elif path.is_file() and not path.name.startswith("~$"):  # Excel's lock on a workbook that is open
            name = f"{path}#{sheet}" if sheet else str(path)
            found[name] = DataSource(name, path, sheet)
    if not found:
        cause = f"there is no file {entry}"
        fix = "Check the path. It starts at the recipe's folder, or at the current one with --set."
        if Path(pattern).is_dir():
            cause, fix = f"the folder {entry} has no data files", "Give JSON, Parquet, CSV, TSV or xlsx."
        raise BadInput(key, cause, fix)
    return [*found.values()]


def _folder(key: str, folder: Path) -> list[DataSource]:
    """Its data files, at any depth."""
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207 (it follows links)
    names = [name for name in names if not (folder / name).is_dir() and not layouts.is_hidden(name)]
    data = [name for name in names if layouts.is_data(name)]
    if len(splits := _first_of_each_split(data, trains=key not in ("data.eval", "FILE"))) > 1:
        cause = f"{folder} holds more than one split: {splits[0]} and {splits[1]}"
        raise BadInput(key, cause, _NAME_THE_FILES)
    sources = [DataSource(str(folder / name), folder / name) for name in data]
    others = [name for name in names if not layouts.is_data(name) and not name.lower().endswith(".md")]
    if sources and others:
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
    for name in others if data else ():
        unread = _UNREAD_FORMAT.search(name)
        if unread and name[: unread.start()] not in by_stem:
            cause = f"{folder} holds {name}, whose format is not read, so its rows would be left out"
            raise BadInput(key, cause, "Save it as Parquet or JSONL, or name the files that you mean.")


def _first_of_each_split(names: list[str], *, trains: bool) -> list[str]:
    """A word anywhere in a path counts. Where rows are trained on, a file with none is of `train`."""
    flat = {name.lower().replace("/", "-"): name for name in names}
    splits = layouts.by_words([*flat])
    if trains:
        named = {name for own in splits.values() for name in own}
        splits = {"train": [name for name in flat if name not in named]} | splits
    return [*dict.fromkeys(flat[own[0]] for own in splits.values() if own)]
