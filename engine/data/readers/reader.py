"""Reads the rows of a data source with the reader for its format."""

import hashlib
import json
from collections.abc import Collection, Iterator

from rlctl.engine.data.builtin import BUILTIN
from rlctl.engine.data.readers import csv_files, json_files
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.errors import BadInput

_TEXT_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv"}
_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx"} | _TEXT_FORMATS
_FORMATS |= {f"{suffix}.gz": kind for suffix, kind in _TEXT_FORMATS.items()}


def format_of(name: str) -> str | None:
    return next((kind for suffix, kind in _FORMATS.items() if name.lower().endswith(suffix)), None)


def read(source: DataSource, names: Collection[str]) -> Iterator[Row]:
    """Yield the rows. `names` are the expected columns, which tell a table's header from a title."""
    if (path := source.path) is None:
        rows = map(json.loads, source.generated) if source.generated else BUILTIN[source.name]()
        for number, fields in enumerate(rows, 1):
            yield Row(f"{source.name}, row {number}", fields)
        return
    try:
        match format_of(path.name):
            case "json":
                yield from json_files.read(source, path)
            case "csv":
                yield from csv_files.read(source, path, names, ",")
            case "tsv":
                yield from csv_files.read(source, path, names, "\t")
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
    if source.generated:  # without the metadata, in which one task records today's date
        problems = [(row.get("question"), row.get("answer")) for row in read(source, ())]
        return hashlib.sha256(json.dumps(problems).encode()).hexdigest()
    if source.path is None:
        return hashlib.sha256(json.dumps(BUILTIN[source.name]()).encode()).hexdigest()
    with source.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
