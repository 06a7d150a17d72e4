"""Reads another trainer's flags by type, and records which flags are refused or not needed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

T = TypeVar("T")
MAX_DEPTH = 20
"""How deeply a flag's lists and tables may be nested."""
_VARIABLE = re.compile(r"(^|[/:])\$[A-Za-z_(]|\$\{")


@dataclass(frozen=True)
class Flag:
    value: Any
    text: str | None = None
    """A scalar value as it was typed, so that a name such as `1e5` is not turned into a number."""


class Flags:
    """The flags of one command line.

    The typed readers return their default for a flag that is absent or null. They also return it after
    refusing a bad value, so that one conversion reports every bad flag.
    """

    def __init__(self, tool: str, command: str = "") -> None:
        self.tool = tool
        self.place = f"convert {command or tool.lower()}"
        self.given: dict[str, Flag] = {}
        self.read: set[str] = set()
        self.refused: dict[str, str] = {}
        self._skipped: list[tuple[str, str]] = []

    def refuse(self, name: str, why: str) -> None:
        self.refused.setdefault(name, why)

    def skip(self, why: str, *patterns: str) -> None:
        """Record why matching flags are not needed, unless the recipe uses them. The first reason wins."""
        self._skipped += [(pattern, why) for pattern in patterns]

    def why_skipped(self, name: str) -> str | None:
        return next((why for pattern, why in self._skipped if fnmatchcase(name, pattern)), None)

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self.given if fnmatchcase(name, pattern)]

    def first_given(self, *names: str) -> str:
        """Return the first of a setting's aliases that is given, or else its first alias."""
        self.read.update(names)
        given = [name for name in names if self.value(name) is not None]
        if given:
            self.skip(f"{given[0]} takes precedence", *given[1:])
        return (given or names)[0]

    def value(self, name: str) -> Any:
        self.read.add(name)
        value = self.given[name].value if name in self.given else None
        if is_unexpanded(value):
            self.refuse(name, "it contains an unexpanded variable. Write out its value")
            return None
        return value

    def number(self, name: str, default: T) -> float | T:
        value = self.value(name)
        if type(value) in (int, float) and abs(value) < 2**63:
            return float(value)
        return self._fall_back(name, "a number", default)

    def integer(self, name: str, default: T) -> int | T:
        value = self.value(name)
        if type(value) in (int, float) and abs(value) < 2**63 and value == int(value):
            return int(value)
        return self._fall_back(name, "an integer", default)

    def count(self, name: str, default: T) -> int | T:
        value = self.integer(name, 0)
        return value if value >= 1 else self._fall_back(name, "an integer of 1 or more", default)

    def boolean(self, name: str, default: T) -> bool | T:
        value = self.value(name)
        if isinstance(value, bool):
            return value
        return self._fall_back(name, "no value" if name.startswith("--") else "True or False", default)

    def text(self, name: str, default: T) -> str | T:
        if self.value(name) is not None and (text := self.given[name].text):
            return text
        return self._fall_back(name, "one value", default)

    def texts(self, name: str) -> list[str]:
        value = self.value(name)
        if not isinstance(value, list):
            text = self.text(name, None)
            return [text] if text else []
        if all(isinstance(item, str) and item for item in value):
            return value
        return self._fall_back(name, "a list of strings", [])

    def choice(self, name: str, default: str, meanings: Mapping[str, T]) -> T:
        word = self.text(name, default)
        if word not in meanings:
            self.refuse(name, f"rlctl has no equivalent of {word!r}, only of {', '.join(meanings)}")
            word = default
        return meanings[word]

    def table(self, name: str) -> tuple[dict[str, Any], list[str]]:
        """Return the flags under a dotted name as nested dicts, along with the names of those flags."""
        names = [*self.matching(name), *self.matching(f"{name}.*")]
        tree: dict[str, Any] = {}
        for flag in names:
            *parents, last = f"root{flag.removeprefix(name)}".split(".")
            node = tree
            for part in parents:
                node = node.setdefault(part, {})
            node[last] = self.value(flag)
        if isinstance(tree.get("root"), dict):
            return tree["root"], names
        return self._fall_back(name, "a table", {}), names

    def allow_only(self, name: str, allowed: Any, why: str) -> None:
        """Refuse a flag unless it is null or has the one value that rlctl can honour."""
        if self.value(name) not in (None, allowed):
            self.refuse(name, why)

    def require(self, name: str, why: str = "it is required") -> None:
        if self.value(name) is None:
            self.refuse(name, why)

    def _fall_back(self, name: str, wanted: str, default: T) -> T:
        """Return the default. If the flag has a value, refuse it for not being of the wanted type."""
        if (value := self.value(name)) == "":
            self.refuse(name, "it is empty, as if a variable was not set")
        elif value is not None:
            self.refuse(name, f"it takes {wanted}")
        return default


def is_unexpanded(value: Any) -> bool:
    """Whether a value still has a shell's variable in it."""
    return any(_VARIABLE.search(text) for text in _texts_in(value))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)
