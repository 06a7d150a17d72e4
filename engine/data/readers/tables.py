"""Finds the header of a CSV file or a worksheet, and turns the lines below the header into rows."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from rlctl.engine.data.readers.rows import AmbiguousCell, DataSource, Row, normalize_name
from rlctl.errors import BadInput

TOP_LINES = 30
"""How many non-blank lines are searched for the header."""
_MAX_NAME_CHARS = 200
_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}
_TOTALS = {"total", "totals", "grand total"}


class Line(NamedTuple):
    number: int
    place: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def clean_cell(cell: str) -> str:
    if (bare := cell.strip()) in _ERRORS:
        return AmbiguousCell.of(cell, f"holds the spreadsheet error {bare}", "Fix it, or remove the row.")
    return cell if bare else ""


def count_known(line: Line, names: Collection[str]) -> int:
    """Count how many of the column names that the caller looks for are in the line."""
    cells = {normalize_name(cell) for cell in line.cells if len(cell) <= _MAX_NAME_CHARS}
    known = {normalize_name(part) for name in names for part in (name, name.partition(".")[0])}
    return len(cells & (known - {""}))


def guess_header(lines: Iterable[Line], names: Collection[str]) -> Line | None:
    """Return the first line with the most known names, or else the first with the most filled cells."""

    def rank(line: Line) -> tuple[int, int]:
        count = count_known(line, names)
        # A title of one cell can be a column's name, so a wider line wins the tie.
        return count, (min(line.filled, 2) if count else line.filled)

    return max(islice(lines, TOP_LINES), key=rank, default=None)


def split_header(
    source: DataSource, lines: Iterator[Line], names: Collection[str]
) -> tuple[Line | None, Iterable[Line]]:
    """Return the header and the lines below it."""
    top = list(islice(lines, TOP_LINES))
    if not (header := guess_header(top, names)):
        return None, []
    above = top[: top.index(header)]
    if any(_could_be_header(line, header, names) for line in above):
        cause = "either this or a line above it could be the header"
        raise BadInput(header.place, cause, "Remove what is above the header, or rename its columns.")
    if above:
        source.add_note(f"what is above the header ({header.place.rpartition(', ')[2]}) was left out")
    name, count = Counter(cell.strip() for cell in header.cells if cell.strip()).most_common(1)[0]
    if count > 1:
        raise BadInput(header.place, f"{count} columns are named {name!r:.60}", "Rename all but one.")
    return header, chain(top[len(above) + 1 :], lines)


def _could_be_header(line: Line, header: Line, names: Collection[str]) -> bool:
    """Whether `header` may be a data row below `line` that happens to hold a word such as `question`."""
    if not line.filled >= header.filled > 1:
        return False
    is_adjacent = header.number <= line.number + 1 + sum(cell.count("\n") for cell in line.cells)
    return count_known(line, names) > 0 or (is_adjacent and count_known(header, names) == 1)


def to_rows(header: Line, lines: Iterable[Line]) -> Iterator[Row]:
    """Yield rows, leaving out unnamed columns and the repeated headers of concatenated files."""
    named = [(index, name.strip()) for index, name in enumerate(header.cells) if name]
    last = None
    for line in lines:
        if line.cells != header.cells:
            last = line
            yield Row(line.place, {name: line.cell(index) for index, name in named}, is_tabular=True)
    if last and last.filled < len(named) and next(filter(None, last.cells)).strip().casefold() in _TOTALS:
        raise BadInput(last.place, "this looks like a row of totals", "Remove it. If it is data, move it up.")
