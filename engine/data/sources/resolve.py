"""Expands a recipe's entries into data sources: paths, globs, folders, URLs, generated and hub datasets."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlctl.engine.data.builtin import BUILTIN
from rlctl.engine.data.readers import limits
from rlctl.engine.data.readers.rows import DataSource
from rlctl.engine.data.sources import folders, gym, hub, remote
from rlctl.errors import BadInput, explaining_files
from rlctl.text.urls import url_scheme

_SHEET = re.compile(r"(.*\.xlsx)#([^/]+)", re.IGNORECASE)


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
    if url_scheme(entry):
        with_sheet = _SHEET.fullmatch(entry)
        return remote.fetch(key, *with_sheet.groups()) if with_sheet else remote.fetch(key, entry)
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
    """Return the data files of a folder, at any depth."""
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207 (it follows links)
    data, notes = folders.choose(key, str(folder), (name for name in names if not (folder / name).is_dir()))
    sources = [DataSource(str(folder / name), folder / name) for name in data]
    if sources:
        sources[0].notes += notes
    return sources
