"""Makes the paths in a recipe absolute, and checks the URLs among them. A key's type says if it is a path."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.config.keys import path_marker
from rlctl.errors import BadInput
from rlctl.fields import PathKind
from rlctl.text.urls import LOCAL_PATH_FIX, require_local, require_store_url, url_scheme

_PREFIX = re.compile(r"^(builtin|hf|reasoning-gym|run):")
_SUPPORTED_PREFIXES = {"data": ("builtin", "hf", "reasoning-gym"), "model": ("run",)}
_RELATIVE_GLOB = re.compile(r"^(?![/~]).*[*?\[]")
_FIXES = {
    "data": "Give a path or a URL. For a data set on the Hugging Face hub, write hf:ORG/NAME.",
    "model": "Give a folder or a URL. For a model on the Hugging Face hub, write ORG/NAME.",
}


class PathValue(NamedTuple):
    """One path in a recipe that has not been validated. `container[slot]` is its text."""

    key: str
    kind: PathKind
    container: Any
    slot: str | int

    @property
    def text(self) -> Any:
        return self.container[self.slot]


def path_values(recipe: dict[str, Any]) -> list[PathValue]:
    """Return every path that the recipe gives. Malformed values are left for the schema to refuse."""
    return [value for value in _candidates(recipe) if isinstance(value.text, str) and value.text]


def _candidates(recipe: dict[str, Any]) -> Iterator[PathValue]:
    for name, place, table in _tables(recipe):
        for key, value in table.items():
            marker = path_marker(name, key, table.get("type"))
            if marker is None or value in marker.keywords:
                continue
            if marker.kind == "command":
                if isinstance(value, list) and value and "/" in str(value[0]):  # a bare name is found on PATH
                    yield PathValue(f"{place}.{key}", marker.kind, value, 0)
            elif marker.kind == "data" and isinstance(value, dict):  # named sets
                for set_name in value:
                    yield from _data_paths(f"{place}.{key}.{set_name}", value, set_name)
            elif marker.kind == "data":
                yield from _data_paths(f"{place}.{key}", table, key)
            else:
                yield PathValue(f"{place}.{key}", marker.kind, table, key)


def _data_paths(place: str, table: dict[str, Any], key: str) -> list[PathValue]:
    if isinstance(table[key], list):
        return [PathValue(place, "data", table[key], index) for index in range(len(table[key]))]
    return [PathValue(place, "data", table, key)]


def _tables(recipe: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each table's name, its place (such as `reward.0`) and its keys."""
    for name, value in recipe.items():
        if isinstance(value, dict):
            yield name, name, value
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, dict):
                    yield name, f"{name}.{index}", item


def anchor_paths(recipe: dict[str, Any], base: Path, changed: Sequence[str] | None = None) -> None:
    """Make the paths that are still relative start at `base`. A URL is left for `refuse_urls`.

    A hub name looks like a relative path. So if `changed` is given, only the models among those keys are
    looked for on the disk.
    """
    for name, _, table in _tables(recipe):
        runs_in_a_copy = name == "agent" or (name == "tool" and table.get("type") == "mcp")
        if runs_in_a_copy and table.get("command") and not table.get("folder"):
            table["folder"] = str(base)
    for value in path_values(recipe):
        text = value.text
        if value.kind == "store" or text.startswith("/") or _PREFIX.match(text) or url_scheme(text):
            continue
        anchored = str(base / os.path.expanduser(text))  # noqa: PTH111 (it never raises)
        if value.kind == "model":
            is_new = changed is None or any(f"{value.key}.".startswith(f"{key}.") for key in changed)
            if not is_new or not (text.startswith((".", "~")) or Path(anchored).exists()):
                continue
        elif value.kind == "data" and _RELATIVE_GLOB.search(text) and not (base / text).exists():
            # Only the user's part is a pattern: the folder's name may contain brackets.
            anchored = f"{glob.escape(str(base))}/{text}"
        value.container[value.slot] = anchored


def refuse_urls(recipe: dict[str, Any]) -> None:
    """Raise `BadInput`, with the key as its place, for a path whose scheme its key does not support."""
    for value in path_values(recipe):
        if value.kind == "store" or (value.kind in ("data", "model") and url_scheme(value.text)):
            require_store_url(value.key, value.text, is_folder=value.kind != "data")
            continue
        fix = _FIXES.get(value.kind, LOCAL_PATH_FIX)
        require_local(value.key, value.text, fix)
        prefix = _PREFIX.match(value.text)
        if prefix and prefix[1] not in _SUPPORTED_PREFIXES.get(value.kind, ()):
            raise BadInput(value.key, f"this key does not support {prefix[0]}", fix)
