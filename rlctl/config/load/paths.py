"""Which values of a recipe are paths: making them absolute, and refusing a URL among them."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rlctl.errors import BadInput
from rlctl.text.urls import LOCAL_PATH_FIX, require_local, url_scheme

Kind = Literal["file", "data", "model"]
"""`data` may also be a glob or a data set's name, and `model` a name on the hub or a run."""

_PREFIX = re.compile(r"^(builtin|hf|run):")
_PATTERN = re.compile(r"^(?![/~]).*[*?\[]")
_KEYS: dict[str, dict[str, Kind]] = {
    "model": {"path": "model"},
    "data": {"train": "data", "eval": "data", "chat_template": "file"},
    "priming": {"data": "data"},
    "algorithm": {"seed_tasks": "data", "cache": "file"},
    "rollout": {"draft_model": "model", "python": "file"},
    "teacher": {"path": "model", "python": "file"},
    "reward": {"path": "model"},
    "tool": {"path": "file"},
    "plugin": {"path": "file"},
    "tracking": {"tensorboard": "file"},
}
_FIXES: dict[Kind, str] = {
    "file": LOCAL_PATH_FIX,
    "data": f"{LOCAL_PATH_FIX} For a data set on the Hugging Face hub, write hf:ORG/NAME.",
    "model": f"{LOCAL_PATH_FIX} For a model on the Hugging Face hub, write ORG/NAME.",
}


class PathValue(NamedTuple):
    """One path in a recipe's table. `holder[slot]` is its text."""

    key: str
    kind: Kind
    holder: Any
    slot: str | int

    @property
    def text(self) -> str:
        return str(self.holder[self.slot])


def path_values(table: dict[str, Any]) -> Iterator[PathValue]:
    """Every path that the recipe gives. Malformed values are left to the schema."""
    for value in _candidates(table):
        is_text = isinstance(value.holder[value.slot], str) and value.text != ""
        if is_text and (value.key, value.text) != ("data.chat_template", "none"):
            yield value


def _candidates(table: dict[str, Any]) -> Iterator[PathValue]:
    for name, keys in _KEYS.items():
        for place, holder in _tables(table, name):
            for key, kind in keys.items():
                if name == "reward" and holder.get("type") == "python":
                    kind = "file"
                if kind == "data" and isinstance(entries := holder.get(key), list):
                    for index in range(len(entries)):
                        yield PathValue(f"{place}.{key}", kind, entries, index)
                elif key in holder:
                    yield PathValue(f"{place}.{key}", kind, holder, key)
    for _, notify in _tables(table, "notify"):
        command = notify.get("command")
        if isinstance(command, list) and command and "/" in str(command[0]):  # a bare name is found on PATH
            yield PathValue("notify.command", "file", command, 0)


def _tables(table: dict[str, Any], name: str) -> list[tuple[str, dict[str, Any]]]:
    """The table of this name, or each table of a list such as `[[reward]]`, with its place."""
    found = table.get(name)
    if isinstance(found, list):
        return [(f"{name}.{index}", item) for index, item in enumerate(found) if isinstance(item, dict)]
    return [(name, found)] if isinstance(found, dict) else []


def anchor_paths(table: dict[str, Any], base: Path, changed: Sequence[str] | None = None) -> None:
    """Make the paths that are still relative start at `base`. A URL is left for `refuse_urls`.

    A hub name looks like a relative path, so with `changed`, only the models among those keys are looked for.
    """
    for value in path_values(table):
        text = value.text
        if text.startswith("/") or _PREFIX.match(text) or url_scheme(text):
            continue
        anchored = str(base / os.path.expanduser(text))  # noqa: PTH111 (it never raises)
        if value.kind == "model":
            is_new = changed is None or any(f"{value.key}.".startswith(f"{key}.") for key in changed)
            if not is_new or not (text.startswith((".", "~")) or Path(anchored).exists()):
                continue
        elif value.kind == "data" and _PATTERN.search(text) and not (base / text).exists():
            # Only the user's part is a pattern: the folder's name may hold brackets.
            anchored = f"{glob.escape(str(base))}/{text}"
        value.holder[value.slot] = anchored


def refuse_urls(table: dict[str, Any]) -> None:
    """Raise `BadInput`, with the key as its place, for a path whose scheme its key does not support."""
    for value in path_values(table):
        require_local(value.key, value.text, _FIXES[value.kind])
        prefix = _PREFIX.match(value.text)
        if prefix and prefix[1] not in _prefixes_of(value):
            raise BadInput(value.key, f"this key does not support {prefix[0]}", _FIXES[value.kind])


def _prefixes_of(value: PathValue) -> tuple[str, ...]:
    if value.kind == "data":
        return "builtin", "hf"
    return ("run",) if value.kind == "model" else ()
