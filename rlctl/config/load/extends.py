"""Reads the chain of files that `extends` names, and merges them into one table."""

import difflib
import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.load import shipped, toml
from rlctl.config.load.paths import anchor_paths
from rlctl.config.validate.rules import reads_key
from rlctl.errors import BadInput
from rlctl.system.paths import SHIPPED
from rlctl.text.urls import require_local

MAX_FILES = 16
EXCLUSIVE_KEYS = {
    "train.steps": "epochs",
    "train.epochs": "steps",
    "train.warmup_steps": "warmup_ratio",
    "train.warmup_ratio": "warmup_steps",
    "data.prompt_key": "prompt_template",
    "data.prompt_template": "prompt_key",
    "notify.webhook": "webhook_secret",
    "notify.webhook_secret": "webhook",
    "agent.command": "path",
    "agent.path": "command",
}
"""Setting one of these keys drops the other key of its table."""
_DEPENDENT_KEYS = {("model", "path"): ("revision", "trust_remote_code"), ("data", "train"): ("weights",)}
"""The keys that describe one model or one list of files, and are dropped when that changes."""


class Layer(NamedTuple):
    source: str
    """The file's name in errors."""
    path: Path
    table: dict[str, Any]
    """The keys that the file itself sets, with absolute paths."""


def read(source: str) -> list[Layer]:
    """Read a recipe, then the recipe that it extends, and so on."""
    layers: list[Layer] = []
    path = _find(require_local("recipe", source), Path(), source)
    folder = Path.cwd()
    while True:
        if path.parent != SHIPPED:  # which is inside the package, where nobody keeps data
            folder = path.parent.resolve() if layers else path.absolute().parent
        table = toml.read(path, source)
        base = table.pop("extends", None)
        place = f"{source}: extends"
        if path.parent == SHIPPED and "agent" in table:  # a shipped agent's file is beside its recipe
            anchor_paths({"agent": table["agent"]}, SHIPPED)
        anchor_paths(table, folder)
        layers.append(Layer(source, path, table))
        if base is None:
            return layers
        if not isinstance(base, str) or not base:
            raise BadInput(place, f"expected one name, got {base!r:.80}", 'Write extends = "base.toml".')
        path = _find(require_local(place, base), path.parent, place)
        source = base if path.parent == SHIPPED else str(path)
        if any(path.samefile(layer.path) for layer in layers):
            cycle = " extends ".join([*(layer.source for layer in layers), source])
            raise BadInput(place, f"the recipes extend each other in a cycle: {cycle}", "Remove this line.")
        if len(layers) == MAX_FILES:
            raise BadInput(place, f"a recipe may be made of at most {MAX_FILES} files", "Join some of them.")


def _find(name: str, folder: Path, place: str) -> Path:
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (it never raises)
    if os.path.isfile(path):  # noqa: PTH113 (nor does this)
        return path
    recipes = shipped.paths()
    if name in recipes:
        return recipes[name]
    cause = (
        "there is no such recipe file" if place == name else f"there is no such recipe file as {path!s:.300}"
    )
    similar = difflib.get_close_matches(name[:200], recipes, n=1)
    fix = f"Did you mean {similar[0]}?" if similar else f"Give a TOML file, or one of: {', '.join(recipes)}."
    raise BadInput(place, cause, fix)


def merge(layers: Sequence[Layer]) -> dict[str, Any]:
    table = deepcopy(layers[-1].table)
    for layer in reversed(layers[:-1]):
        for name, key in list(_dropped_keys(table, layer.table)):
            _keys(table, name).pop(key, None)
        table.pop("name", None)
        _overlay(table, deepcopy(layer.table))
    return table


def _overlay(table: dict[str, Any], child: dict[str, Any]) -> None:
    for key, value in child.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _overlay(table[key], value)
        else:
            table[key] = value


def _keys(table: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the table with this name, or an empty one. The schema will refuse a malformed table."""
    value = table.get(name)
    return value if isinstance(value, dict) else {}


def _dropped_keys(base: dict[str, Any], child: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the table and key of each value in `base` that the keys of `child` make meaningless."""
    for given, other in EXCLUSIVE_KEYS.items():
        name, key = given.split(".")
        if key in _keys(child, name):
            yield name, other
    for (name, key), others in _DEPENDENT_KEYS.items():
        if _keys(child, name).get(key) not in (None, _keys(base, name).get(key)):
            yield from ((name, other) for other in others)
    old = str(_keys(base, "algorithm").get("type", "grpo"))
    new = str(_keys(child, "algorithm").get("type", old))
    if old != new and {old, new} <= ALGORITHM_TYPES.keys():
        for key in ALGORITHM_TYPES[old].model_fields.keys() - ALGORITHM_TYPES[new].model_fields.keys():
            yield "algorithm", key
        for name in base:
            for key in _keys(base, name):
                if not reads_key(ALGORITHM_TYPES[new], name, key):
                    yield from ((name, dropped) for dropped in (key, *_DEPENDENT_KEYS.get((name, key), ())))


def blame(error: BadInput, key: str, layers: Sequence[Layer]) -> BadInput:
    """Move an error to the file that sets its key, if the recipe inherits that key."""
    parts = key.partition(" ")[0].split(".")  # a place such as "guard 'entropy'" begins with its list
    origin = next((layer for layer in layers if _has(layer.table, parts)), layers[0])
    if origin is layers[0]:
        return error
    is_list = isinstance(origin.table[parts[0]], list)
    instead = f"a list of its own, even {parts[0]} = []," if is_list else "a value of its own"
    fix = f"{error.fix} {layers[0].source} inherits it, and {instead} would replace it."
    return BadInput(f"{origin.source}: {key}", error.cause, fix)


def _has(node: Any, parts: Sequence[str]) -> bool:
    """Whether a table sets a key. A list is never merged, so its file answers for all keys of its items."""
    if not parts or not isinstance(node, dict):
        return True
    return parts[0] in node and _has(node[parts[0]], parts[1:])
