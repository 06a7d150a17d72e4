"""Rows from an xlsx workbook. A cell is the text that the sheet shows, where that is beyond doubt."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from decimal import Decimal
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from rlctl.engine.data.readers import limits, tables
from rlctl.engine.data.readers.rows import DataSource, Doubtful, Row
from rlctl.engine.data.readers.tables import Line
from rlctl.errors import BadInput, describe

_MAX_ROWS = 2**20  # as in Excel
_PLAIN_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
_AS_TEXT = "Format the column as text, and type the value again."


def read(source: DataSource, path: Path, names: Collection[str]) -> Iterator[Row]:
    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which are not read
    try:
        with ExitStack() as files:
            book = _Book(source, path, files)
            lines = book.lines(book.choose_sheet(names))
            header, below = tables.split(source, lines, names)
            if header:
                yield from tables.rows(header, chain(below, lines))
    except BadInput:
        raise
    except Exception as error:  # openpyxl lets through whatever damage makes its parsers raise
        cause = f"this is not a whole xlsx workbook ({describe(error)[:200]})"
        raise BadInput(source.name, cause, "Save it again.") from None


class _Book:
    def __init__(self, source: DataSource, path: Path, files: ExitStack) -> None:
        self._source, self._path, self._files = source, path, files
        self._values = self._open(data_only=True)

    def _open(self, *, data_only: bool) -> Any:
        file = self._files.enter_context(self._path.open("rb"))
        book = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
        return self._files.enter_context(closing(book))

    @cached_property
    def _formulas(self) -> Any:
        """openpyxl gives either a cell's formula or its value."""
        return self._open(data_only=False)

    @cached_property
    def _never_calculated(self) -> bool:
        """XlsxWriter stores 0 as each formula's value, and asks for a calculation."""
        with zipfile.ZipFile(self._path) as archive:
            return b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")

    def choose_sheet(self, names: Collection[str]) -> str:
        source, sheets = self._source, self._values.worksheets
        if source.sheet:
            if source.sheet not in (titles := [sheet.title for sheet in sheets]):
                raise BadInput(source.name, "there is no such sheet", f"Use one of: {', '.join(titles)}.")
            return source.sheet
        shown = [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
        headers = {one: tables.header_of(islice(self.lines(one), tables.TOP_LINES), names) for one in shown}
        filled = {title: header for title, header in headers.items() if header}
        likely = [title for title, header in filled.items() if tables.known(header, names)] or [*filled]
        if len(likely) > 1:
            cause = f"the rows could be on any of the sheets {', '.join(map(repr, likely))}"
            raise BadInput(source.name, cause, f"Name one, as in {source.name}#{likely[0]}.")
        if len(filled) > 1:
            source.note(f"only the sheet {likely[0]!r} was read")
        return str((likely or shown)[0])

    def lines(self, title: str) -> Iterator[Line]:
        """Blank ones are left out."""
        length, formulas = self._values[title].max_row, None
        name = self._source.name if self._source.sheet else f"{self._source.name}#{title}"
        for number, row in _numbered(self._values[title]):
            place, cells = f"{name}, row {number}", [*map(_text, row)]
            if number > _MAX_ROWS:
                raise BadInput(place, f"a sheet may have at most {_MAX_ROWS:,} rows", "Save it as CSV.")
            if sum(map(len, cells)) > limits.MAX_ROW:
                raise limits.row_too_large(place)
            if unsure := [index for index, cell in enumerate(row) if self._may_lack_its_value(cell)]:
                formulas = formulas or _numbered(self._formulas[title])
                written = next(other for at, other in formulas if at == number)
                for index in unsure:
                    if written[index].data_type == "f":
                        cause = "holds a formula that was never calculated"
                        fix = "Open the file in a spreadsheet and save it, or write the cell as text."
                        cells[index] = Doubtful.of(str(written[index].value), cause, fix)
            self._source.done = min(1, number / (length or _MAX_ROWS))
            if any(cells):
                yield Line(number, place, cells)

    def _may_lack_its_value(self, cell: Any) -> bool:
        if cell is EMPTY_CELL or cell.data_type != "n":
            return False
        return cell.value is None or (cell.value == 0 and self._never_calculated)


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some writers declare too small a size, and the rest would be lost
    return enumerate(sheet.iter_rows(), 1)


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            text = _CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
            return tables.tidy(text.replace("\r\n", "\n"))
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format)
        case datetime.datetime() if cell.number_format.replace("\\", "").lower() == "yyyy-mm-dd":
            return value.date().isoformat()
    cause = f"holds a date or time ({value}), which a spreadsheet also makes of 1/2 or 3:4"
    return Doubtful.of(str(value), cause, _AS_TEXT)


def _number(value: float, shape: str) -> str:
    exact = Decimal(f"{value:.15g}")  # a spreadsheet keeps 15 digits
    text = f"{exact:f}"
    if abs(exact) >= 10**15:
        return Doubtful.of(text, f"holds the number {text:.40}, of which only 15 digits are kept", _AS_TEXT)
    if shape.lower() in ("general", "@"):
        return text
    if form := _PLAIN_FORMAT.fullmatch(shape):
        scaled, decimals = abs(exact) * (100 if form["percent"] else 1), len(form["decimals"] or "")
        width = len(form["whole"]) + decimals + bool(decimals)
        shown = format(scaled, f"0{width}{',' * bool(form['grouped'])}.{decimals}f")
        if Decimal(shown.replace(",", "")) == scaled:
            return "-" * (exact < 0) + shown + form["percent"]
    return Doubtful.of(
        text, f"holds the number {text}, and its format {shape!r} shows another text", _AS_TEXT
    )
