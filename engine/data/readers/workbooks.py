"""Reads xlsx workbooks. A cell is read as the text that the sheet displays, or else is marked as ambiguous.

That takes number formats and formulas, which openpyxl gives and python-calamine does not.
"""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from rlctl.engine.data.readers import limits, tables
from rlctl.engine.data.readers.rows import AmbiguousCell, DataSource, Row
from rlctl.engine.data.readers.tables import Line
from rlctl.errors import BadInput, describe

_MAX_ROWS = 2**20  # as in Excel
_PLAIN_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+(?:\.(?P<decimals>0+))?)(?P<percent>%?)")
_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
_AS_TEXT = "Format the column as text, and type the value again."


def read(source: DataSource, path: Path, names: Collection[str]) -> Iterator[Row]:
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which are not read
    try:
        with ExitStack() as files:
            book = _Workbook(source, path, files)
            lines = book.lines(book.choose_sheet(names))
            header, body = tables.split_header(source, lines, names)
            if header:
                yield from tables.to_rows(header, body)
    except BadInput:
        raise
    except Exception as error:  # openpyxl lets through whatever damage makes its parsers raise
        cause = f"this is not a whole xlsx workbook ({describe(error)[:200]})"
        raise BadInput(source.name, cause, "Save it again.") from None


class _Workbook:
    def __init__(self, source: DataSource, path: Path, files: ExitStack) -> None:
        self._source, self._path, self._files = source, path, files
        self._values = self._open(data_only=True)

    def _open(self, *, data_only: bool) -> Any:
        file = self._files.enter_context(self._path.open("rb"))
        book = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
        return self._files.enter_context(closing(book))

    @cached_property
    def _formulas(self) -> Any:
        """Open the workbook again, since openpyxl gives either a cell's formula or its value."""
        return self._open(data_only=False)

    @cached_property
    def _never_calculated(self) -> bool:
        """Whether the file asks to be calculated, as those of XlsxWriter do, which stores 0 for a formula."""
        with zipfile.ZipFile(self._path) as archive:
            return b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")

    def choose_sheet(self, names: Collection[str]) -> str:
        source = self._source
        if source.sheet:
            titles = [sheet.title for sheet in self._values.worksheets]
            if source.sheet not in titles:
                raise BadInput(source.name, "there is no such sheet", f"Use one of: {', '.join(titles)}.")
            return source.sheet
        visible = [sheet.title for sheet in self._values.worksheets if sheet.sheet_state == "visible"]
        headers = {title: tables.guess_header(self.lines(title), names) for title in visible}
        filled = {title: header for title, header in headers.items() if header}
        likely = [title for title, header in filled.items() if tables.count_known(header, names)]
        likely = likely or list(filled)
        if len(likely) > 1:
            cause = f"the rows could be on any of the sheets {', '.join(map(repr, likely))}"
            raise BadInput(source.name, cause, f"Name one, as in {source.name}#{likely[0]}.")
        if len(filled) > 1:
            source.add_note(f"only the sheet {likely[0]!r} was read")
        return str((likely or visible)[0])

    def lines(self, title: str) -> Iterator[Line]:
        """Yield the rows of a sheet that are not blank."""
        length = self._values[title].max_row
        formulas = None
        name = self._source.name if self._source.sheet else f"{self._source.name}#{title}"
        for number, row in _numbered_rows(self._values[title]):
            place = f"{name}, row {number}"
            cells = [_displayed_text(cell) for cell in row]
            if number > _MAX_ROWS:
                raise BadInput(place, f"a sheet may have at most {_MAX_ROWS:,} rows", "Save it as CSV.")
            if sum(map(len, cells)) > limits.MAX_ROW:
                raise limits.row_too_large(place)
            if suspects := [index for index, cell in enumerate(row) if self._may_lack_its_value(cell)]:
                formulas = formulas or _numbered_rows(self._formulas[title])
                formula_row = next(other for index, other in formulas if index == number)
                for index in suspects:
                    if formula_row[index].data_type == "f":
                        cause = "holds a formula that was never calculated"
                        fix = "Open the file in a spreadsheet and save it, or write the cell as text."
                        cells[index] = AmbiguousCell.of(str(formula_row[index].value), cause, fix)
            self._source.fraction_read = min(1, number / (length or _MAX_ROWS))
            if any(cells):
                yield Line(number, place, cells)

    def _may_lack_its_value(self, cell: Any) -> bool:
        if cell is EMPTY_CELL or cell.data_type != "n":
            return False
        return cell.value is None or (cell.value == 0 and self._never_calculated)


def _numbered_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some writers declare too small a size, and the rest would be lost
    return enumerate(sheet.iter_rows(), 1)


def _displayed_text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            text = _CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
            return tables.clean_cell(text.replace("\r\n", "\n"))
        case bool():
            return str(value).upper()
        case int() | float():
            return _displayed_number(value, cell.number_format)
        case datetime.datetime() if cell.number_format.replace("\\", "").lower() == "yyyy-mm-dd":
            return value.date().isoformat()
    cause = f"holds a date or time ({value}), which a spreadsheet also makes of 1/2 or 3:4"
    return AmbiguousCell.of(str(value), cause, _AS_TEXT)


def _displayed_number(value: float, number_format: str) -> str:
    exact = Decimal(f"{value:.15g}")  # a spreadsheet keeps 15 digits
    text = f"{exact:f}"
    if abs(exact) >= 10**15:
        cause = f"holds the number {text:.40}, of which only 15 digits are kept"
        return AmbiguousCell.of(text, cause, _AS_TEXT)
    if number_format.lower() in ("general", "@"):
        return text
    if form := _PLAIN_FORMAT.fullmatch(number_format):
        scaled = abs(exact) * (100 if form["percent"] else 1)
        grouping = "," if form["grouped"] else ""
        shown = format(scaled, f"0{len(form['digits'])}{grouping}.{len(form['decimals'] or '')}f")
        if Decimal(shown.replace(",", "")) == scaled:
            return ("-" if exact < 0 else "") + shown + form["percent"]
    cause = f"holds the number {text}, and its format {number_format!r} shows another text"
    return AmbiguousCell.of(text, cause, _AS_TEXT)
