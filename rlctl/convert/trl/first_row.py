"""Reads the first row of a recipe's local data, because a row's form decides how TRL treats the row."""

import csv
import glob
import json
import os
from pathlib import Path
from typing import Any

from rlctl.convert.builder import RecipeBuilder

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_METADATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_MAX_CHARACTERS = 2**24


def data_files(folder: Path) -> list[Path]:
    """List the files in a folder, at any depth, except hidden files and the `datasets` library's own."""
    found = (folder / name for name in sorted(glob.glob("**/*.*", root_dir=folder, recursive=True)))  # noqa: PTH207
    return [
        file
        for file in found
        if file.name.removesuffix(".gz").endswith(_SUFFIXES) and file.name not in _METADATA
    ]


def first_row(recipe: RecipeBuilder) -> dict[str, Any] | None:
    """Return the first training row, or None if it is on the Hub or cannot be read. `check` validates it."""
    try:
        source = os.path.expanduser((recipe.get("data.train") or [""])[0])  # noqa: PTH111
        file = Path(min(glob.glob(source, recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
        row = _read(data_files(file)[0] if file.is_dir() else file)
    except (OSError, ValueError, LookupError, RecursionError, StopIteration, csv.Error):
        return None
    return row if isinstance(row, dict) else None


def _read(file: Path) -> Any:
    if not file.is_file():
        return None
    if file.suffix == ".parquet":
        import pyarrow.parquet

        return next(pyarrow.parquet.ParquetFile(file).iter_batches(1)).to_pylist()[0]
    with file.open(encoding="utf-8-sig", newline="") as stream:
        if file.suffix in (".csv", ".tsv"):
            return next(csv.DictReader(stream, delimiter="," if file.suffix == ".csv" else "\t"))
        return json.JSONDecoder().raw_decode(stream.read(_MAX_CHARACTERS).lstrip("[ \t\r\n"))[0]


def set_chat_template(recipe: RecipeBuilder, row: dict[str, Any] | None, column: str) -> None:
    """Turn off the chat template for rows of plain text, to which TRL applies none."""
    if row is None:
        recipe.differs(
            'if the prompts are text and not messages, set data.chat_template = "none", as TRL would.'
        )
        return
    if isinstance(row.get(column), str):
        recipe.set("data.chat_template", "none", why="TRL applies no template to a text")
    if added := [name for name in ("system", "system_prompt", "choices", "options") if name in row]:
        recipe.differs(f"rlctl adds the column {added[0]} to the prompt. To prevent that, rename the column.")
