"""Reads CSV and TSV. Every cell is text, so `007` and `1,234` stay as they are."""

import csv
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from rlctl.engine.data.readers import limits, tables, text_files
from rlctl.engine.data.readers.rows import DataSource, Row, strip_cell
from rlctl.engine.data.readers.tables import Line
from rlctl.errors import BadInput

_DELIMITERS = ",;\t|"
_SAMPLE_CHARS = 2**20
_QUOTING = 'Put a cell in double quotes if it holds {!r}, a quote or a line break, and write a quote as "".'


def read(source: DataSource, path: Path, names: Collection[str], default_delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(limits.MAX_ROW)
    encoding = text_files.detect_encoding(source, path)
    with closing(text_files.read_lines(source, path, encoding)) as text:
        sample = text_files.take(text, _SAMPLE_CHARS)
    delimiter, is_padded = _sniff(source, sample, names, default_delimiter)
    if is_padded:
        source.add_note("a space follows its separators, so the spaces around cells were removed")
    lines = _parse(source, text_files.read_lines(source, path, encoding), delimiter, is_padded)
    header, body = tables.split_header(source, lines, names)
    if header:
        yield from tables.to_rows(header, _check_alignment(header, body, delimiter))


def _sniff(source: DataSource, sample: list[str], names: Collection[str], default: str) -> tuple[str, bool]:
    """Return the delimiter that gives the best header, and whether the cells are padded with spaces."""

    def try_parse(text: list[str], delimiter: str, is_padded: bool) -> Iterator[Line]:
        with suppress(BadInput):  # with the wrong delimiter, the quotes are misplaced
            yield from _parse(source, text, delimiter, is_padded)

    headers = {}
    for delimiter in default + _DELIMITERS:
        if header := tables.guess_header(try_parse(sample, delimiter, is_padded=True), names):
            headers[delimiter] = header
    if not headers:
        return default, False
    best = max(headers, key=lambda sign: (tables.count_known(headers[sign], names), headers[sign].filled))
    first_two = islice(try_parse(sample[headers[best].number - 1 :], best, is_padded=False), 2)
    padded = [line for line in first_two if len(line.cells) > 1 and line.cells[1].startswith(" ")]
    return best, len(padded) == 2


def _parse(source: DataSource, text: Iterable[str], delimiter: str, is_padded: bool) -> Iterator[Line]:
    """Yield the records that are not blank, each numbered by the line on which it starts."""
    number = 1
    record_size = 0

    def size_checked() -> Iterator[str]:
        nonlocal record_size
        for line in text:
            record_size += len(line)
            if record_size > limits.MAX_ROW:
                raise limits.row_too_large(f"{source.name}, line {number}")
            yield line

    reader = csv.reader(size_checked(), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        for record in reader:
            cells = [tables.clean_cell(strip_cell(cell) if is_padded else cell) for cell in record]
            if any(cells):
                yield Line(number, f"{source.name}, line {number}", cells)
            number = reader.line_num + 1
            record_size = 0
    except csv.Error as error:
        cause = f"a quote is not closed where its cell ends ({error})"
        raise BadInput(f"{source.name}, line {number}", cause, _QUOTING.format(delimiter)) from None


def _check_alignment(header: Line, lines: Iterable[Line], delimiter: str) -> Iterator[Line]:
    """Refuse a line whose cells an unquoted delimiter has shifted into other columns."""
    named = [index for index, name in enumerate(header.cells) if name]
    first = None
    for line in lines:
        first = first or line
        cells = line.cells
        # Columns with no name may come first, as pandas' index does.
        has_stray_cell = any(cells[index] for index in range(named[0], len(cells)) if not header.cell(index))
        if has_stray_cell or len(cells) <= named[-1]:
            cause = f"its cells do not line up with the header's {len(named)} columns: it has {len(cells)}"
            raise BadInput(line.place, cause, _QUOTING.format(delimiter))
        if len(cells) != len(first.cells) and cells != header.cells:
            cause = f"it has {len(cells)} cells, and line {first.number} has {len(first.cells)}"
            raise BadInput(line.place, cause, _QUOTING.format(delimiter))
        yield line
