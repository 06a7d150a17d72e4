"""`extends`: the chain of files that a recipe is made of, and the one table that they come to."""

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
EITHER = {
    "train.steps": "epochs",
    "train.epochs": "steps",
    "notify.webhook": "webhook_secret",
    "notify.webhook_secret": "webhook",
}
"""Giving one of these keys takes away the other of its table."""
_SAID_OF = {("model", "path"): ("revision", "trust_remote_code"), ("data", "train"): ("weights",)}
"""What holds of one model or one list of files, and not of another."""


class Layer(NamedTuple):
    source: str
    """What errors call it."""
    path: Path
    table: dict[str, Any]
    """Its own keys, with absolute paths."""


def read(source: str) -> list[Layer]:
    """The recipe, then the one that it extends, and so on."""
    layers: list[Layer] = []
    path, folder = _find(require_local("recipe", source), Path(), source), Path.cwd()
    while True:
        if path.parent != SHIPPED:  # which is inside the package, where nobody keeps data
            folder = path.parent.resolve() if layers else path.absolute().parent
        table = toml.read(path, source)
        base, place = table.pop("extends", None), f"{source}: extends"
        anchor_paths(table, folder)
        layers.append(Layer(source, path, table))
        if base is None:
            return layers
        if not isinstance(base, str) or not base:
            raise BadInput(place, f"expected one name, got {base!r:.80}", 'Write extends = "base.toml".')
        path = _find(require_local(place, base), path.parent, place)
        source = base if path.parent == SHIPPED else str(path)
        if any(path.samefile(layer.path) for layer in layers):
            ring = " extends ".join([*(layer.source for layer in layers), source])
            raise BadInput(place, f"the recipes make a ring: {ring}", "Remove this line.")
        if len(layers) == MAX_FILES:
            raise BadInput(place, f"a recipe may be made of at most {MAX_FILES} files", "Join some of them.")


def _find(name: str, folder: Path, place: str) -> Path:
    path, known = folder / os.path.expanduser(name), shipped.paths()  # noqa: PTH111 (it never raises)
    if os.path.isfile(path):  # noqa: PTH113 (nor does this)
        return path
    if name in known:
        return known[name]
    close = difflib.get_close_matches(name[:200], known, n=1)
    raise BadInput(
        place,
        "there is no such recipe file" + f" as {path!s:.300}" * (place != name),
        f"Did you mean {close[0]}?" if close else f"Give a TOML file, or one of: {', '.join(known)}.",
    )


def merge(layers: Sequence[Layer]) -> dict[str, Any]:
    table = deepcopy(layers[-1].table)
    for layer in reversed(layers[:-1]):
        for name, key in list(_displaced(table, layer.table)):
            _keys(table, name).pop(key, None)
        table.pop("name", None)
        _overlay(table, deepcopy(layer.table))
    return table


def _overlay(table: dict[str, Any], own: dict[str, Any]) -> None:
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _overlay(table[key], value)
        else:
            table[key] = value


def _keys(table: dict[str, Any], name: str) -> dict[str, Any]:
    """A malformed table is left to the schema."""
    return found if isinstance(found := table.get(name), dict) else {}


def _displaced(base: dict[str, Any], own: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The table and key of each value in `base` that loses its meaning beside those of `own`."""
    for given, other in EITHER.items():
        name, key = given.split(".")
        if key in _keys(own, name):
            yield name, other
    for (name, key), others in _SAID_OF.items():
        if _keys(own, name).get(key) not in (None, _keys(base, name).get(key)):
            yield from ((name, other) for other in others)
    old = str(_keys(base, "algorithm").get("type", "grpo"))
    new = str(_keys(own, "algorithm").get("type", old))
    if old != new and {old, new} <= ALGORITHM_TYPES.keys():
        for key in ALGORITHM_TYPES[old].model_fields.keys() - ALGORITHM_TYPES[new].model_fields.keys():
            yield "algorithm", key
        for name in base:
            for key in _keys(base, name):
                if not reads_key(ALGORITHM_TYPES[new], name, key):
                    yield from ((name, one) for one in (key, *_SAID_OF.get((name, key), ())))


def blame(error: BadInput, key: str, layers: Sequence[Layer]) -> BadInput:
    """The same error, at the file that has the key if that is not the recipe itself."""
    parts = key.partition(" ")[0].split(".")  # a place such as "guard 'entropy'" begins with its list
    origin = next((layer for layer in layers if _has(layer.table, parts)), layers[0])
    if origin is layers[0]:
        return error
    is_list = isinstance(origin.table[parts[0]], list)
    instead = f"a list of its own, even {parts[0]} = []," if is_list else "a value of its own"
    fix = f"{error.fix} {layers[0].source} inherits it, and {instead} would replace it."
    return BadInput(f"{origin.source}: {key}", error.cause, fix)


def _has(node: Any, parts: Sequence[str]) -> bool:
    """A list comes whole from one file, so what its items lack is that file's doing too."""
    if not parts or not isinstance(node, dict):
        return True
    return parts[0] in node and _has(node[parts[0]], parts[1:])
