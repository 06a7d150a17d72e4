"""From lines of cells to rows: finding the header of a CSV file or of a sheet, and what stands below it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from rlctl.engine.data.readers.rows import DataSource, Doubtful, Row, folded
from rlctl.errors import BadInput

TOP_LINES = 30
"""The header is among the first so many that are not blank."""
_LONGEST_NAME = 200
_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}
_TOTALS = {"total", "totals", "grand total"}


class Line(NamedTuple):
    number: int
    place: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def tidy(cell: str) -> str:
    if (bare := cell.strip()) in _ERRORS:
        return Doubtful.of(cell, f"holds the spreadsheet error {bare}", "Mend the cell, or remove the row.")
    return cell if bare else ""


def known(line: Line, names: Collection[str]) -> int:
    """How many of the columns that the reader looks for it names."""
    cells = {folded(cell) for cell in line.cells if len(cell) <= _LONGEST_NAME}
    return len(cells & {folded(part) for name in names for part in (name, name.partition(".")[0])} - {""})


def header_of(top: Iterable[Line], names: Collection[str]) -> Line | None:
    """The first line that names the most known columns. If none names any, the first of the fullest."""

    def likelihood(line: Line) -> tuple[int, int]:
        count = known(line, names)
        return count, (line.filled > 1 if count else line.filled)  # a title can be a column's name

    return max(top, key=likelihood, default=None)


def split(
    source: DataSource, lines: Iterator[Line], names: Collection[str]
) -> tuple[Line | None, list[Line]]:
    """Takes the first of `lines`. Returns the header, and those that were taken from below it."""
    top = list(islice(lines, TOP_LINES))
    if not (header := header_of(top, names)):
        return None, []
    above = top[: top.index(header)]
    if any(_could_head(line, header, names) for line in above):
        cause = "either this or a line above it could be the header"
        raise BadInput(header.place, cause, "Remove what is above the header, or rename its columns.")
    if above:
        source.note(f"what is above the header ({header.place.rpartition(', ')[2]}) was left out")
    name, count = Counter(filter(None, map(str.strip, header.cells))).most_common(1)[0]
    if count > 1:
        raise BadInput(header.place, f"{count} columns are named {name!r:.60}", "Rename all but one.")
    return header, top[len(above) + 1 :]


def _could_head(line: Line, header: Line, names: Collection[str]) -> bool:
    """Whether `header` may be a row below `line` that happens to hold a word such as `question`."""
    if not line.filled >= header.filled > 1:
        return False
    is_adjacent = header.number <= line.number + 1 + sum(cell.count("\n") for cell in line.cells)
    return known(line, names) > 0 or (is_adjacent and known(header, names) == 1)


def rows(header: Line, lines: Iterable[Line]) -> Iterator[Row]:
    """Columns with no name are left out, and so is the header where joined files repeat it."""
    named, last = [(index, name.strip()) for index, name in enumerate(header.cells) if name], None
    for line in lines:
        if line.cells != header.cells:
            cells, last = line.cells + [""] * (len(header.cells) - len(line.cells)), line
            yield Row(line.place, {name: cells[index] for index, name in named}, is_tabular=True)
    if last and last.filled < len(named) and next(filter(None, last.cells)).strip().casefold() in _TOTALS:
        raise BadInput(last.place, "this looks like a row of totals", "Remove it. If it is data, move it up.")
