"""Builds the converted recipe, and accounts for every flag as used, not needed or refused."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlctl.config.load import recipe_file
from rlctl.config.recipe import Recipe
from rlctl.convert.flags import MAX_DEPTH, Flags
from rlctl.convert.secrets import find_secret
from rlctl.errors import BadInput
from rlctl.text.display import one_line


@dataclass(frozen=True)
class Conversion:
    toml: str
    unneeded: dict[str, str]
    """Each flag that the recipe does not use, with the reason."""
    differences: list[str]


@dataclass(frozen=True)
class _Setting:
    value: Any
    sources: tuple[str, ...]
    why: str


class RecipeBuilder:
    """Collects recipe keys, each with the flags that it came from."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._settings: dict[str, _Setting] = {}
        self._differences: list[str] = []

    def set(self, key: str, value: Any, *sources: str, why: str = "") -> None:
        """Set a key such as `reward.0.path`, unless the value is None. `sources` are the flags behind it."""
        if fault := _unwritable(value):
            self._flags.refuse(sources[0], f"it contains {fault}, which a recipe cannot hold")
        elif secret := find_secret(value):
            holders = (name for name in sources if find_secret(self._flags.value(name), name))
            culprit = next(holders, sources[0] if sources else key)
            fix = "Have your code read it from a variable, and name that in the recipe's env.secrets"
            self._flags.refuse(culprit, f"it contains {secret}, and a recipe is stored with the run. {fix}")
        elif value is not None:
            given = tuple(name for name in dict.fromkeys(sources) if name in self._flags.given)
            self._settings[key] = _Setting(value, given, why)

    def copy(self, key: str, read: Callable[[str, Any], Any], flag: str, default: Any = None) -> None:
        """Set a key to one flag's value. `read` is a typed reader of `Flags`, such as `flags.number`."""
        self.set(key, read(flag, default), flag)

    def copy_choice(self, key: str, flag: str, default: str, meanings: Mapping[str, str]) -> None:
        """Set a key to rlctl's name for the choice that a flag makes."""
        self.set(key, self._flags.choice(flag, default, meanings), flag)

    def get(self, key: str) -> Any:
        return self._settings[key].value if key in self._settings else None

    def remove(self, *keys: str) -> list[str]:
        """Unset keys, and return the flags that they came from."""
        removed = [self._settings.pop(key) for key in keys if key in self._settings]
        return [name for setting in removed for name in setting.sources]

    def differs(self, how: str) -> None:
        """Note a difference in behaviour that no flag can remove."""
        self._differences.append(one_line(how, 400))

    def finish(self) -> Conversion:
        """Return the recipe, or raise one error that names every refused flag."""
        unneeded = self._explain_unused_flags()
        toml = self._toml()
        self._validate(toml)
        if refused := self._flags.refused:
            lines = (f"\n  {one_line(name, 200)}: {one_line(why, 400)}" for name, why in refused.items())
            raise BadInput(
                self._flags.place,
                f"no recipe is equivalent, because of{''.join(lines)}",
                "Change these flags, or leave out those that you can do without.",
            )
        return Conversion(toml, unneeded, self._differences)

    def _explain_unused_flags(self) -> dict[str, str]:
        """Return why each unused flag is not needed. A flag that no rule knows is refused."""
        flags = self._flags
        used = {name for setting in self._settings.values() for name in setting.sources}
        unneeded = {}
        for name in flags.given:
            if name in used:
                continue
            if why := flags.why_skipped(name):
                unneeded[name] = why
            elif name in flags.read:
                unneeded[name] = "with this value, it changes nothing"
            else:
                close = difflib.get_close_matches(name, flags.read, n=1, cutoff=0.9)
                hint = f". Did you mean {close[0]}?" if close else ""
                flags.refuse(name, f"rlctl does not know this flag, and it may change the training{hint}")
        return unneeded

    def _validate(self, toml: str) -> None:
        """Validate the recipe, and blame an invalid key on the flag that it came from."""
        try:
            recipe_file.validate(tomllib.loads(toml), "")
        except BadInput as error:
            key = error.place.removeprefix(": ")
            sources = self._settings[key].sources if key in self._settings else ()
            if sources or not self._flags.refused:  # otherwise the error only follows from a refusal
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
            lines.append("")
            if name:
                lines.append(f"[[{name}]]" if position else f"[{name}]")
            lines += tables[table]
        return "\n".join(lines)


def _unwritable(value: Any, depth: int = 0) -> str:
    """Describe the first part of a value that TOML cannot hold, or return an empty string."""
    if depth > MAX_DEPTH:
        return f"values nested more than {MAX_DEPTH} deep"
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        return "a lone surrogate character"
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return next(filter(None, (_unwritable(item, depth + 1) for item in items)), "")
    return "a null" if value is None and depth else ""


def _toml_value(value: Any) -> str:
    """Write a value as one line of TOML, escaping every character that a terminal would act on."""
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
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
