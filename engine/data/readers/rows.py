"""A data source, and a row, whose columns are looked up regardless of case, spaces and underscores."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.engine.data.cells import parse_structure
from rlctl.errors import BadInput

MISSING = object()


@dataclass
class DataSource:
    """One file, or one generated dataset."""

    name: str
    """What messages and the run's plan call the source."""
    path: Path | None = None
    sheet: str = ""
    entry: int = 0
    """The index of the item in the recipe's list that names the source."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the source was read."""
    fraction_read: float = 0.0
    generated: Sequence[bytes] = ()
    """For a task of reasoning-gym, the JSON of each row."""

    def add_note(self, text: str) -> None:
        if (note := f"{self.name}: {text}") not in self.notes:
            self.notes.append(note)


class AmbiguousCell(str):
    """A spreadsheet cell that may not be what the user typed. It is refused in a column that rlctl reads."""

    cause: str
    fix: str

    @classmethod
    def of(cls, text: str, cause: str, fix: str) -> "AmbiguousCell":
        cell = cls(text)
        cell.cause, cell.fix = cause, fix
        return cell


def strip_cell(cell: str) -> str:
    """Strip a cell of one line. Around several lines, such as code, white space may be intended."""
    return cell if "\n" in cell else cell.strip()


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Normalize a column name, so that `Ground Truth ` and `groundTruth` both match `ground_truth`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@lru_cache(maxsize=64)
def _by_normalized_name(names: tuple[Any, ...]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(normalize_name(str(name)), []).append(name)
    return spellings


class Row(NamedTuple):
    place: str
    fields: dict[str, Any]
    is_tabular: bool = False

    def has(self, key: str) -> bool:
        return self._find(key) is not MISSING

    def get(self, key: str, default: Any = None) -> Any:
        """Return a column's value. A dot reaches into a nested column, even one that is stored as text."""
        value = self._find(key)
        if isinstance(value, AmbiguousCell):
            raise BadInput(self.place, f"column {key!r} {value.cause}", value.fix)
        return default if value is MISSING else value

    def label(self, key: str, default: Any = None) -> Any:
        """Return a value that is compared and never shown to the model. A table's cell is stripped."""
        value = self.get(key, default)
        return strip_cell(value) if self.is_tabular and isinstance(value, str) else value

    def parse_nested(self, key: str, value: Any, bracket: str) -> Any:
        """Parse `value` as a list or an object if it is text that starts with `bracket`."""
        if not isinstance(value, str) or not value.lstrip().startswith(bracket):
            return value
        if (parsed := parse_structure(value)) is None:
            cause = f"column {key!r} is not valid JSON: {value!r:.60}"
            raise BadInput(self.place, cause, "Fix the cell. A spreadsheet cuts cells at 32,767 characters.")
        return parsed

    def _find(self, key: str) -> Any:
        value = self._lookup(self.fields, key)
        if value is not MISSING or "." not in key:
            return value
        value = self.fields
        for part in key.split("."):
            value = self.parse_nested(key, value, "{")
            value = self._lookup(value, part) if isinstance(value, dict) else MISSING
        return value

    def _lookup(self, fields: dict[str, Any], key: str) -> Any:
        if key in fields:
            return fields[key]
        names = _by_normalized_name(tuple(fields)).get(normalize_name(key), [])
        if len(names) > 1:
            cause = f"the columns {names[0]!r} and {names[1]!r} could both be {key!r}"
            raise BadInput(self.place, cause, "Rename one of them.")
        return fields[names[0]] if names else MISSING
