"""The recipe that a conversion builds: each key with where it came from, and the account of every flag."""

import difflib
import json
import re
import tomllib
from dataclasses import dataclass
from typing import Any

from rlctl.config.load import recipe_file
from rlctl.config.recipe import Recipe
from rlctl.convert.flags import Flags
from rlctl.errors import BadInput
from rlctl.text.display import one_line

_DEEPEST = 20


@dataclass(frozen=True)
class Converted:
    toml: str
    unneeded: dict[str, str]
    """Each flag that the recipe does not use, with the reason."""
    differences: list[str]


@dataclass(frozen=True)
class _Setting:
    value: Any
    sources: tuple[str, ...]
    why: str


class Draft:
    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._settings: dict[str, _Setting] = {}
        self._differences: list[str] = []

    def set(self, key: str, value: Any, *sources: str, why: str = "") -> None:
        """Set a key such as `reward.0.path`, unless the value is None. `sources` are the flags behind it."""
        if fault := _unwritable(value):
            self._flags.refuse(sources[0], f"it holds {fault}, which a recipe cannot")
        elif value is not None:
            given = tuple(name for name in dict.fromkeys(sources) if name in self._flags.given)
            self._settings[key] = _Setting(value, given, why)

    def get(self, key: str) -> Any:
        return self._settings[key].value if key in self._settings else None

    def remove(self, *keys: str) -> list[str]:
        """Returns the flags that they came from."""
        removed = [self._settings.pop(key) for key in keys if key in self._settings]
        return [name for setting in removed for name in setting.sources]

    def differs(self, how: str) -> None:
        """Tell of a difference that no flag can remove."""
        self._differences.append(one_line(how, 400))

    def finish(self) -> Converted:
        flags, unneeded = self._flags, {}
        used = {name for setting in self._settings.values() for name in setting.sources}
        for name in (name for name in flags.given if name not in used):
            if why := flags.why_skipped(name):
                unneeded[name] = why
            elif name in flags.read:
                unneeded[name] = "with this value, it changes nothing"
            else:
                close = difflib.get_close_matches(name, flags.read, n=1, cutoff=0.9)
                guess = f". Did you mean {close[0]}?" if close else ""
                flags.refuse(name, f"rlctl does not know it, so it may change the mathematics{guess}")
        toml = self._toml()
        self._validate(toml)
        if flags.refused:
            lines = (
                f"\n  {one_line(name, 200)}: {one_line(why, 400)}" for name, why in flags.refused.items()
            )
            raise BadInput(
                f"convert {flags.tool.lower()}",
                f"no recipe is equivalent, because of{''.join(lines)}",
                "Change these flags, or leave out those that you can do without.",
            )
        return Converted(toml, unneeded, self._differences)

    def _validate(self, toml: str) -> None:
        """What the recipe's own rules refuse is put down to the flag that it came from."""
        try:
            recipe_file.validate(tomllib.loads(toml), "")
        except BadInput as error:
            key = error.place.removeprefix(": ")
            sources = self._settings[key].sources if key in self._settings else ()
            if sources or not self._flags.refused:  # otherwise it only follows from a refusal
                self._flags.refuse(sources[0] if sources else key, f"as {key}, {error.cause}. {error.fix}")

    def _toml(self) -> str:
        tool = self._flags.tool
        lines = [f"# Converted from {tool}'s arguments. Relative paths start at this file's folder."]
        lines += [f"# Differs: {how}" for how in self._differences]
        tables: dict[str, list[str]] = {}
        for key, setting in self._settings.items():
            table, _, name = key.rpartition(".")
            origin = "; ".join(filter(None, [", ".join(setting.sources), setting.why])) or f"{tool}'s default"
            line = f"{name} = {_toml_value(setting.value)}"
            tables.setdefault(table, []).append(f"{line:<34}  # {one_line(origin, 400)}")
        order = ["", *Recipe.model_fields]
        for table in sorted(tables, key=lambda table: order.index(table.partition(".")[0])):
            name, _, position = table.partition(".")
            heading = [f"[[{name}]]" if position else f"[{name}]"] if name else []
            lines += ["", *heading, *tables[table]]
        return "\n".join(lines)


def _unwritable(value: Any, depth: int = 0) -> str:
    if depth > _DEEPEST:
        return f"values nested more than {_DEEPEST} deep"
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        return "half of a character"
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return next(filter(None, (_unwritable(one, depth + 1) for one in items)), "")
    return "a null" if value is None and depth else ""


def _toml_value(value: Any) -> str:
    """On one line, and with every character that a terminal would act on as an escape."""
    if isinstance(value, dict):
        pairs = (
            f"{key if key.isascii() and key.isidentifier() else _toml_value(key)} = {_toml_value(inner)}"
            for key, inner in value.items()
        )
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    if isinstance(value, float):
        return repr(value)
    text = json.dumps(value, ensure_ascii=False)
    return "".join(one if one.isprintable() else f"\\U{ord(one):08x}" for one in text)
