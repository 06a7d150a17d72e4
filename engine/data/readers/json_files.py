"""Reads JSON Lines, and streams a JSON array row by row."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rlctl.engine.data.readers import limits, text_files
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.errors import BadInput

_LAYOUTS = "The file is one JSON object on each line, or one array of objects."
_NON_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def read(source: DataSource, path: Path) -> Iterator[Row]:
    with closing(text_files.read_chunks(source, path)) as chunks:
        first = next((chunk.strip() for chunk in chunks if chunk.strip()), "")
    return _ArrayReader(source, path).rows() if first.startswith("[") else _read_lines(source, path)


def _read_lines(source: DataSource, path: Path) -> Iterator[Row]:
    for number, line in enumerate(text_files.read_lines(source, path), 1):
        if text := line.strip():
            place = f"{source.name}, line {number}"
            try:
                row = _to_row(place, json.loads(text))
            except json.JSONDecodeError as error:
                raise _invalid(place, f"{_describe(error)}, column {error.colno}") from None
            except (ValueError, RecursionError) as error:
                raise _invalid(place, str(error)) from None
            if number == 1 and _is_dataframe(row.fields):
                fix = f'From pandas, write it with orient="records". {_LAYOUTS}'
                raise BadInput(place, "this is a whole table, not a row", fix)
            yield row


def _is_dataframe(fields: dict[str, Any]) -> bool:
    """Whether pandas wrote this object as a whole table: by column, by index, or with rows under `data`."""

    def is_numbered(value: Any) -> bool:
        return isinstance(value, dict) and bool(value) and all(key.isdecimal() for key in value)

    if set(fields) in ({"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"}):
        return isinstance(fields["data"], list)
    is_nested = bool(fields) and all(isinstance(value, dict) for value in fields.values())
    return is_nested and (is_numbered(fields) or all(map(is_numbered, fields.values())))


def _describe(error: json.JSONDecodeError) -> str:
    excerpt = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"{error.msg.removesuffix(' at')} at {repr(excerpt) if excerpt else 'the end'}"


def _invalid(place: str, cause: str) -> BadInput:
    return BadInput(place, f"this is not valid JSON ({cause})", f"Fix or remove it. {_LAYOUTS}")


def _to_row(place: str, fields: Any) -> Row:
    if not isinstance(fields, dict):
        raise BadInput(place, "this is not a JSON object", _LAYOUTS)
    return Row(place, fields)


class _ArrayReader:
    """Decodes an array's rows from a sliding buffer, with the same decoder as JSON Lines.

    ijson would refuse the NaN that Python writes, turn a lone surrogate into `?`, and name no line.
    """

    def __init__(self, source: DataSource, path: Path) -> None:
        self._name = source.name
        self._chunks = text_files.read_chunks(source, path)
        self._buffer = ""
        self._position = 0
        self._line = 1

    def rows(self) -> Iterator[Row]:
        self._accept("[")
        number = 0
        has_more = not self._accept("]")
        while has_more:
            self._peek()
            number += 1
            place = f"{self._name}, row {number} (line {self._line})"
            yield _to_row(place, self._decode(place))
            has_more = self._accept(",")
            if has_more and self._accept("]"):
                raise _invalid(place, "a comma follows the last row")
            if not has_more and not self._accept("]"):
                raise _invalid(place, "neither a comma nor the array's end follows it")
        if self._peek():
            raise _invalid(f"{self._name}, line {self._line}", "there is more after the array")

    def _decode(self, place: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._position <= limits.MAX_ROW and self._refill():
                    continue  # the buffer may have ended inside the row
                end = len(self._buffer) if error.msg.startswith("Unterminated") else error.pos
                if end - self._position > limits.MAX_ROW:
                    raise limits.row_too_large(place) from None
                raise _invalid(place, _describe(error)) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(place, str(error)) from None
            if end - self._position > limits.MAX_ROW:
                raise limits.row_too_large(place)
            self._advance(end)
            return value

    def _refill(self) -> bool:
        """Double the unread text, so that a long row is parsed only a few times. Return False at EOF."""
        unread = self._buffer[self._position :]
        added = text_files.take(self._chunks, max(2**16, len(unread)))
        if added:
            self._buffer = "".join([unread, *added])
            self._position = 0
        return bool(added)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _peek(self) -> str:
        """Skip white space, and return the next character, or "" at EOF."""
        while True:
            if match := _NON_SPACE.search(self._buffer, self._position):
                self._advance(match.start())
                return match[0]
            self._advance(len(self._buffer))
            if not self._refill():
                return ""

    def _accept(self, character: str) -> bool:
        if self._peek() != character:
            return False
        self._position += 1
        return True
