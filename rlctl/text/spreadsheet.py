"""CSV in which text stays text when a spreadsheet opens it, and numbers stay numbers."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence

from rlctl.text.display import plain

Cell = str | int | float | None

# A spreadsheet converts these although they begin with a letter: booleans, and dates such as "SEPT2".
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}[\s.,]*"
_CONVERTED = re.compile(rf"(true|false)\s*\Z|{_WEEKDAY}\d|({_WEEKDAY})?{_MONTH}[\s.,/-]*\d", re.IGNORECASE)


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes:
    """Encode a table as UTF-8. Excel needs a byte order mark for that, unless everything is ASCII."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    text = buffer.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _cell(value: Cell) -> Cell:
    """Prefix text with an apostrophe where needed. Quotes would not keep `=1+1` or `007` as text."""
    if isinstance(value, float) and not math.isfinite(value):
        value = json.dumps(value)
    if not isinstance(value, str) or not value:
        return value
    text = plain(value)
    return text if text[0].isalpha() and not _CONVERTED.match(text) else f"'{text}"
