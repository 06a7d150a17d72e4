"""Parses verl's arguments, which are Hydra overrides: `key=value`, `+key=value`, `++key=value` and `~key`."""

import re
from collections.abc import Sequence
from typing import Any

from rlctl.convert.command_line import MAX_ARGUMENTS, number_or_text
from rlctl.convert.flags import MAX_DEPTH, Flag, Flags
from rlctl.errors import BadInput

_OVERRIDE = re.compile(r"(\+\+|\+|~|)([\w-]+(?:[./@][\w-]+){0,30})\s*(?:=(.*))?", re.DOTALL)
_OPTIONS = {"-cp": "--config-path", "-cn": "--config-name", "-cd": "--config-dir"}
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_PLAIN = re.compile(r"(?:\\.|\$\{[^}]*\}|[^,\[\]{}'\"])*", re.DOTALL)
_KEY = re.compile(r"\s*([^,:\[\]{}'\"]+):")
_LITERALS = {"null": None, "true": True, "false": False}


def read_overrides(words: Sequence[str], flags: Flags) -> None:
    """Add the overrides to `flags`. A key's last value wins."""
    remaining = iter(words)
    added = set()
    for word in remaining:
        option, equals, text = word.partition("=")
        option = _OPTIONS.get(option, option)
        if option in _OPTIONS.values():
            text = (text if equals else next(remaining, "")).strip("'\"")
            flags.given[option] = Flag(text, text)
            continue
        override = _OVERRIDE.fullmatch(word)
        if not override or (override[3] is None and override[1] != "~"):
            flags.refuse(word, "this is not KEY=VALUE. If it is a variable, write out its value")
            continue
        prefix, name, value = override.groups()
        if prefix == "~":
            _put(flags, name, Flag(None))
            if name in added:
                del flags.given[name]
            continue
        if prefix:
            added.add(name)
        try:
            _put(flags, name, _parse_value(value))
            flags.refused.pop(name, None)
        except ValueError as error:
            flags.refuse(name, str(error))


def _put(flags: Flags, name: str, flag: Flag) -> None:
    """Store a flag. A table becomes one flag for each of its values, because Hydra merges tables."""
    if len(flags.given) > MAX_ARGUMENTS:
        raise BadInput("convert verl", f"the limit is {MAX_ARGUMENTS:,} values", "Give only the flags.")
    if isinstance(flag.value, dict) and flag.value and not any("." in key for key in flag.value):
        for key, inner in flag.value.items():
            _put(flags, f"{name}.{key}", Flag(inner, None if isinstance(inner, list | dict) else str(inner)))
    elif flag.value != {} or not flags.matching(f"{name}.*"):
        for other in list(flags.given):
            if other.startswith(f"{name}.") or name.startswith(f"{other}."):
                del flags.given[other]
        flags.given[name] = flag


def _parse_value(text: str) -> Flag:
    value, rest = _element(text, 0)
    if rest.startswith(","):
        raise ValueError("comma-separated values are a sweep. Give one value, and use submit's --sweep")
    if rest:
        raise ValueError("its quotes or brackets do not match")
    if isinstance(value, list | dict):
        return Flag(value)
    return Flag(value, value if isinstance(value, str) else text.strip())


def _element(text: str, depth: int) -> tuple[Any, str]:
    """Parse the value at the start of the text, and return it with the remaining text."""
    text = text.lstrip()
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if text.startswith(("[", "{")):
        return _collection(text, depth)
    if quoted := _QUOTED.match(text):
        # Backslashes are escapes only in front of the quote.
        inner = re.sub(r"(\\+)(.?)", lambda run: _unescaped(run, quoted[1]), quoted[2], flags=re.DOTALL)
        return inner, text[quoted.end() :].lstrip()
    plain = _PLAIN.match(text)
    assert plain  # the pattern also matches empty text
    word = plain[0].rstrip()
    rest = text[plain.end() :]
    if word.endswith("\\"):  # the backslash escapes the space after it
        word = plain[0][: len(word) + 1]
    if word.lower() in _LITERALS:
        return _LITERALS[word.lower()], rest
    return number_or_text(re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", word)), rest


def _unescaped(run: re.Match[str], quote: str) -> str:
    return run[1][: len(run[1]) // 2] + run[2] if run[2] in (quote, "") else run[0]


def _collection(text: str, depth: int) -> tuple[Any, str]:
    items: list[Any] = []
    keys = []
    is_table = text[0] == "{"
    rest = text[1:].lstrip()
    while not rest.startswith("}" if is_table else "]"):
        if items:
            if not rest.startswith(","):
                raise ValueError("its quotes or brackets do not match")
            rest = rest[1:]
        if is_table:
            if not (key := _KEY.match(rest)):
                raise ValueError("a table is written {key: value}, with no quotes around a key")
            keys.append(key[1].strip())
            rest = rest[key.end() :]
        item, rest = _element(rest, depth + 1)
        items.append(item)
    return dict(zip(keys, items, strict=True)) if is_table else items, rest[1:].lstrip()
