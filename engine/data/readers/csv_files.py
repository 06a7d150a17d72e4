"""Rows from CSV and TSV. Every cell is text, so `007` and `1,234` stay as they are."""

import csv
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from rlctl.engine.data.readers import limits, tables, text_files
from rlctl.engine.data.readers.rows import DataSource, Row, trimmed
from rlctl.engine.data.readers.tables import Line
from rlctl.errors import BadInput

_SEPARATORS = ",;\t|"
_SAMPLE = 2**20
_QUOTING = 'Put a cell in double quotes if it holds {!r}, a quote or a line break, and write a quote as "".'


class _Dialect(NamedTuple):
    separator: str
    is_padded: bool
    """Whether spaces beside the separators are there for the eye, and no part of the cells."""


def read(source: DataSource, path: Path, names: Collection[str], usual: str) -> Iterator[Row]:
    """`usual` is the separator, unless the header has another."""
    csv.field_size_limit(limits.MAX_ROW)
    encoding = text_files.spreadsheet_encoding(path)
    if encoding == text_files.WINDOWS_1252:
        source.note("it is not UTF-8, and was read as Windows-1252")
    dialect = _dialect(source, path, encoding, names, usual)
    if dialect.is_padded:
        source.note("a space follows its separators, so the spaces around cells were removed")
    lines = _lines(source, text_files.lines(source, text_files.pieces(source, path, encoding)), dialect)
    header, below = tables.split(source, lines, names)
    if header:
        yield from tables.rows(header, _aligned(header, chain(below, lines), dialect.separator))


def _dialect(source: DataSource, path: Path, encoding: str, names: Collection[str], usual: str) -> _Dialect:
    sample, size = [], 0
    with closing(text_files.pieces(source, path, encoding)) as parts:
        for line in text_files.lines(source, parts):
            sample.append(line)
            if (size := size + len(line)) > _SAMPLE:
                break

    def top(text: list[str], dialect: _Dialect) -> Iterator[Line]:
        with suppress(BadInput):  # under a wrong separator, quotes stand in wrong places
            yield from islice(_lines(source, text, dialect), tables.TOP_LINES)

    found = {one: tables.header_of(top(sample, _Dialect(one, True)), names) for one in usual + _SEPARATORS}
    if not (headers := {separator: header for separator, header in found.items() if header}):
        return _Dialect(usual, False)
    separator = max(headers, key=lambda one: (tables.known(headers[one], names), headers[one].filled))
    first_two = islice(top(sample[headers[separator].number - 1 :], _Dialect(separator, False)), 2)
    is_padded = [any(cell.startswith(" ") for cell in line.cells[1:2]) for line in first_two] == [True, True]
    return _Dialect(separator, is_padded)


def _lines(source: DataSource, text: Iterable[str], dialect: _Dialect) -> Iterator[Line]:
    """Each is placed by the line that it starts on. Blank ones are left out."""
    (separator, is_padded), number, size = dialect, 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in text:
            if (size := size + len(line)) > limits.MAX_ROW:
                raise limits.row_too_large(f"{source.name}, line {number}")
            yield line

    reader = csv.reader(measured(), delimiter=separator, skipinitialspace=is_padded, strict=True)
    try:
        for record in reader:
            if any(cells := [*map(tables.tidy, map(trimmed, record) if is_padded else record)]):
                yield Line(number, f"{source.name}, line {number}", cells)
            number, size = reader.line_num + 1, 0
    except csv.Error as error:
        cause = f"a quote is not closed where its cell ends ({error})"
        raise BadInput(f"{source.name}, line {number}", cause, _QUOTING.format(separator)) from None


def _aligned(header: Line, lines: Iterable[Line], separator: str) -> Iterator[Line]:
    """A separator that is not quoted moves cells into other columns, which shows in their number."""
    named = [index for index, name in enumerate(header.cells) if name]
    first = None
    for line in lines:
        first, cells = first or line, line.cells
        # Columns with no name may come first, as pandas' index does.
        strays = sum(map(bool, cells[named[0] :])) - sum(bool(cells[at]) for at in named if at < len(cells))
        if strays or len(cells) <= named[-1]:
            cause = f"its cells do not line up with the header's {len(named)} columns: it has {len(cells)}"
            raise BadInput(line.place, cause, _QUOTING.format(separator))
        if len(cells) != len(first.cells) and cells != header.cells:
            cause = f"it has {len(cells)} cells, and line {first.number} has {len(first.cells)}"
            raise BadInput(line.place, cause, _QUOTING.format(separator))
        yield line
