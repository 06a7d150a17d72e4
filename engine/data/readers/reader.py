"""Rows from the user's files, by the kind of each, with their places for messages."""

import hashlib
import json
from collections.abc import Collection, Iterator

from rlctl.engine.data.builtin import BUILTIN
from rlctl.engine.data.readers import csv_files, json_files
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.errors import BadInput

_TEXT = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv"}
_KINDS = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx"} | _TEXT
_KINDS |= {f"{suffix}.gz": kind for suffix, kind in _TEXT.items()}


def kind_of(name: str) -> str | None:
    return next((kind for suffix, kind in _KINDS.items() if name.lower().endswith(suffix)), None)


def read(source: DataSource, names: Collection[str]) -> Iterator[Row]:
    """`names` are the columns that the caller looks for. They tell a table's header from a title."""
    if (path := source.path) is None:
        for number, fields in enumerate(BUILTIN[source.name](), 1):
            yield Row(f"{source.name}, row {number}", fields)
        return
    try:
        match kind := kind_of(path.name):
            case "json":
                yield from json_files.read(source, path)
            case "csv" | "tsv":
                yield from csv_files.read(source, path, names, "," if kind == "csv" else "\t")
            case "parquet":
                from rlctl.engine.data.readers import parquet_files

                yield from parquet_files.read(source, path)
            case "xlsx":
                from rlctl.engine.data.readers import workbooks

                yield from workbooks.read(source, path, names)
            case _:
                fix = "Give .jsonl, .json, .csv or .tsv, with or without .gz, or .parquet or .xlsx."
                raise BadInput(source.name, "this kind of file is not read", fix)
    except OSError as error:
        cause = f"cannot be read ({error.strerror or error})"
        raise BadInput(source.name, cause, "Check the file.") from None


def sha256(source: DataSource) -> str:
    if source.path is None:
        return hashlib.sha256(json.dumps(BUILTIN[source.name]()).encode()).hexdigest()
    with source.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
