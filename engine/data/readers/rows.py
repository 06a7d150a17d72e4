"""A source of rows, and a row, whose columns are found however their names were typed."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.engine.data.cells import structure
from rlctl.errors import BadInput

ABSENT = object()


@dataclass
class DataSource:
    """One file, or one built-in set."""

    name: str
    """For messages and the run's record."""
    path: Path | None = None
    sheet: str = ""
    entry: int = 0
    """Which item of the recipe's list it comes from."""
    notes: list[str] = field(default_factory=list)
    """What the user should know of how it was read."""
    done: float = 0.0
    """The share of it that has been read."""

    def note(self, text: str) -> None:
        if (note := f"{self.name}: {text}") not in self.notes:
            self.notes.append(note)


class Doubtful(str):
    """A spreadsheet's cell that may not be what was typed. It is refused in a column that rlctl reads."""

    cause: str
    fix: str

    @classmethod
    def of(cls, text: str, cause: str, fix: str) -> "Doubtful":
        cell = cls(text)
        cell.cause, cell.fix = cause, fix
        return cell


def trimmed(cell: str) -> str:
    """Around several lines, as of code, spaces may be meant."""
    return cell if "\n" in cell else cell.strip()


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """`Ground Truth ` and `groundTruth` both stand for `ground_truth`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@lru_cache(maxsize=64)
def _spellings(names: tuple[Any, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(folded(str(name)), []).append(name)
    return found


class Row(NamedTuple):
    place: str
    fields: dict[str, Any]
    is_tabular: bool = False

    def has(self, key: str) -> bool:
        return self._find(key) is not ABSENT

    def get(self, key: str, default: Any = None) -> Any:
        """A column's value. A dot reaches into a nested one, even if that is written out in a cell."""
        value = self._find(key)
        if isinstance(value, Doubtful):
            raise BadInput(self.place, f"column {key!r} {value.cause}", value.fix)
        return default if value is ABSENT else value

    def label(self, key: str, default: Any = None) -> Any:
        """A value that is compared, not shown to the model. In a table, spaces around it are a slip."""
        value = self.get(key, default)
        return trimmed(value) if self.is_tabular and isinstance(value, str) else value

    def _find(self, key: str) -> Any:
        if (value := self._within(self.fields, key)) is not ABSENT or "." not in key:
            return value
        value = self.fields
        for part in key.split("."):
            value = self.unpacked(key, value, "{")
            value = self._within(value, part) if isinstance(value, dict) else ABSENT
        return value

    def _within(self, fields: dict[str, Any], key: str) -> Any:
        if key in fields:
            return fields[key]
        names = _spellings(tuple(fields)).get(folded(key), [])
        if len(names) > 1:
            cause = f"the columns {names[0]!r} and {names[1]!r} could both be {key!r}"
            raise BadInput(self.place, cause, "Rename one of them.")
        return fields[names[0]] if names else ABSENT

    def unpacked(self, key: str, value: Any, opening: str) -> Any:
        """The list or object that `value` spells, if it is text that starts with `opening`."""
        if not isinstance(value, str) or not value.lstrip().startswith(opening):
            return value
        if (found := structure(value)) is None:
            cause = f"column {key!r} is not valid JSON: {value!r:.60}"
            raise BadInput(self.place, cause, "Mend the cell. A spreadsheet cuts one at 32,767 characters.")
        return found
