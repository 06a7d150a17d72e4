"""Rows from JSON: an object on each line, or one array, which is never in memory whole."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rlctl.engine.data.readers import limits, text_files
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.errors import BadInput

_FORMS = "The file is one JSON object on each line, or one array of objects."
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def read(source: DataSource, path: Path) -> Iterator[Row]:
    with closing(text_files.pieces(source, path)) as parts:
        is_array = next(filter(None, map(str.strip, parts)), "").startswith("[")
    parts = text_files.pieces(source, path)
    return _Array(source.name, parts).rows() if is_array else _lines(source, parts)


def _lines(source: DataSource, parts: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(text_files.lines(source, parts), 1):
        if text := line.strip():
            place = f"{source.name}, line {number}"
            try:
                fields = json.loads(text)
            except json.JSONDecodeError as error:
                raise _invalid(place, f"{_fault(error)}, column {error.colno}") from None
            except (ValueError, RecursionError) as error:
                raise _invalid(place, str(error)) from None
            row = _row(place, fields)
            if number == 1 and _is_a_frame(row.fields):
                fix = f'From pandas, write it with orient="records". {_FORMS}'
                raise BadInput(place, "this is a whole table, not a row", fix)
            yield row


def _is_a_frame(fields: dict[str, Any]) -> bool:
    """As pandas writes one unless told otherwise: by columns, by index, or with the rows under `data`."""

    def is_numbered(value: Any) -> bool:
        return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))

    if set(fields) in ({"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"}):
        return isinstance(fields["data"], list)
    is_nested = bool(fields) and all(isinstance(value, dict) for value in fields.values())
    return is_nested and (is_numbered(fields) or all(map(is_numbered, fields.values())))


def _fault(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}"


def _invalid(place: str, cause: str) -> BadInput:
    return BadInput(place, f"this is not valid JSON ({cause})", f"Mend or remove it. {_FORMS}")


def _row(place: str, fields: Any) -> Row:
    if not isinstance(fields, dict):
        raise BadInput(place, "this is not a JSON object", _FORMS)
    return Row(place, fields)


class _Array:
    """A window that moves over the text."""

    def __init__(self, name: str, parts: Iterator[str]) -> None:
        self._name, self._parts = name, parts
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        self._take("[")
        number, more = 0, not self._take("]")
        while more:
            self._skip_space()
            number += 1
            place = f"{self._name}, row {number} (line {self._line})"
            yield _row(place, self._value(place))
            more = self._take(",")
            if more and self._take("]"):
                raise _invalid(place, "a comma follows the last row")
            if not more and not self._take("]"):
                raise _invalid(place, "neither a comma nor the array's end follows it")
        if self._skip_space():
            raise _invalid(f"{self._name}, line {self._line}", "there is more after the array")

    def _value(self, place: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) - self._at <= limits.MAX_ROW and self._widen():
                    continue  # the window may have ended inside it
                if error.pos - self._at > limits.MAX_ROW or (
                    error.msg.startswith("Unterminated") and len(self._text) - self._at > limits.MAX_ROW
                ):
                    raise limits.row_too_large(place) from None
                raise _invalid(place, _fault(error)) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(place, str(error)) from None
            if end - self._at > limits.MAX_ROW:
                raise limits.row_too_large(place)
            self._move(end)
            return value

    def _widen(self) -> bool:
        """To at least twice what is left, so that a long row is not parsed over and over."""
        left, added, size = self._text[self._at :], [], 0
        for part in self._parts:
            added.append(part)
            if (size := size + len(part)) > max(2**16, len(left)):
                break
        if added:
            self._text, self._at = "".join([left, *added]), 0
        return bool(added)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _skip_space(self) -> bool:
        """Whether anything follows."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._move(space.end())
            if self._at < len(self._text):
                return True
            if not self._widen():
                return False

    def _take(self, mark: str) -> bool:
        found = self._skip_space() and self._text[self._at] == mark
        self._at += found
        return found
