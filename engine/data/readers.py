"""Rows from the user's files, each with its place for messages."""

import glob
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.engine.data.builtin import BUILTIN
from rlctl.errors import BadInput

MAX_ROW_BYTES = 2**24
_JSONL, _PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")


class Row(NamedTuple):
    place: str
    fields: dict[str, Any]


def expand(key: str, sources: Sequence[str]) -> list[str]:
    """The files and built-in sets that a recipe key names."""
    found = []
    for source in sources:
        if source.startswith("builtin:"):
            if source not in BUILTIN:
                raise BadInput(key, f"there is no {source}", f"Use one of: {', '.join(BUILTIN)}.")
            found.append(source)
        elif source.startswith("hf:"):
            raise BadInput(
                key, "hub data sets are not read", "Download the Parquet files, and give their path."
            )
        elif Path(source).is_dir():
            raise BadInput(key, f"{source} is a folder", f"Name its files, for example {source}/*.parquet.")
        elif matches := [source] if Path(source).is_file() else sorted(glob.glob(source, recursive=True)):  # noqa: PTH207
            found += matches
        else:
            raise BadInput(
                key,
                f"there is no file {source}",
                "Check the path. It starts at the recipe's folder, or at the current one with --set.",
            )
    return found


def read(source: str) -> Iterator[Row]:
    if source in BUILTIN:
        for number, fields in enumerate(BUILTIN[source](), 1):
            yield Row(f"{source}, row {number}", fields)
        return
    path = Path(source)
    if path.suffix.lower() not in _JSONL + _PARQUET:
        raise BadInput(source, "this kind of file is not read", "Give a .jsonl or a .parquet file.")
    try:
        yield from _read_jsonl(path) if path.suffix.lower() in _JSONL else _read_parquet(path)
    except OSError as error:
        raise BadInput(source, f"cannot be read ({error.strerror or error})", "Check the file.") from None


def sha256(source: str) -> str:
    if source in BUILTIN:
        return hashlib.sha256(json.dumps(BUILTIN[source]()).encode()).hexdigest()
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_jsonl(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:  # as bytes, since only a line feed ends a row: U+2028 does not
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
            place = f"{path}, line {number}"
            if len(line) > MAX_ROW_BYTES:
                raise BadInput(place, "a row may be at most 16 MiB", "Write one JSON object per line.")
            try:
                if not (text := line.decode("utf-8-sig").strip()):
                    continue
                fields = json.loads(text)
            except UnicodeDecodeError:
                raise BadInput(place, "this is not UTF-8 text", "Save the file as UTF-8.") from None
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg} at column {error.colno}"
                    if isinstance(error, json.JSONDecodeError)
                    else error
                )
                raise BadInput(
                    place,
                    f"this is not valid JSON ({cause})",
                    "Mend or remove it. Each line is one JSON object.",
                ) from None
            if not isinstance(fields, dict):
                raise BadInput(place, "this is not a JSON object", 'Write one {"column": ...} per line.')
            yield Row(place, fields)


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            for name, value in fields.items():
                if isinstance(value, list):  # messages and tools, which a chat template prints
                    fields[name] = _without_null_keys(value)
            yield Row(f"{path}, row {number}", fields)
    except pyarrow.ArrowException as error:
        raise BadInput(str(path), f"this is not a whole Parquet file ({error})", "Copy it again.") from None


def _without_null_keys(value: Any) -> Any:
    """Parquet gives every row the keys of all rows, with null for those that it did not have."""
    if isinstance(value, dict):
        return {key: _without_null_keys(inner) for key, inner in value.items() if inner is not None}
    return [_without_null_keys(inner) for inner in value] if isinstance(value, list) else value
