"""A run's copy of the user's code: each reward's, tool's and plug-in's file, and the Python beside it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from rlctl.errors import BadInput
from rlctl.system.files import sync

MAX_BYTES = 2**26
_SUFFIXES = {"python": (".py",), "environment": (".py",), "plugin": (".py",), "verl": (".yaml", ".yml")}


Code = dict[str, dict[str, bytes]]
"""For the path of each file of the user's code, the contents of the files by their paths from its folder."""


def _tables(recipe: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Those that name a file of code, each with its place, such as `reward.0`."""
    for kind in ("reward", "tool"):
        for index, one in enumerate(recipe.get(kind, ())):
            if one["type"] in _SUFFIXES and "path" in one:
                yield f"{kind}.{index}", one
    if path := recipe.get("plugin", {}).get("path"):
        yield "plugin", {"type": "plugin", "path": path}


def copy_of(place: str, path: str, folder: Path) -> Path:
    """Where `unpack` puts a table's own file."""
    return folder / place.removeprefix("reward.") / Path(path).name


def collect(recipes: Iterable[Mapping[str, Any]]) -> Code:
    tables = {one["path"]: (place, one) for recipe in recipes for place, one in _tables(recipe)}
    return {path: _read(f"{place}.path", one["type"], Path(path)) for path, (place, one) in tables.items()}


def stored(recipe: Mapping[str, Any], folder: Path) -> Code:
    """What `unpack` wrote."""
    return {
        one["path"]: _read(place, one["type"], copy_of(place, one["path"], folder))
        for place, one in _tables(recipe)
    }


def _read(key: str, kind: str, path: Path) -> dict[str, bytes]:
    if not path.is_file() or path.suffix not in _SUFFIXES[kind]:
        cause = f"there is no {'YAML' if kind == 'verl' else 'Python'} file {path}"
        raise BadInput(key, cause, "Check the path. It starts at the recipe's folder.")
    files, total = {}, 0
    for source in dict.fromkeys([path, *_python_files(path.parent)]):
        total += source.stat().st_size
        if total > MAX_BYTES:
            raise BadInput(key, "there is over 64 MiB of Python beside it", "Give it a folder of its own.")
        try:
            files[str(source.relative_to(path.parent))] = source.read_bytes()
        except PermissionError:
            raise BadInput(key, f"{source} cannot be read", "Change its permissions, or move it.") from None
    return files


def _python_files(folder: Path, depth: int = 0) -> Iterator[Path]:
    yield from (path for path in sorted(folder.glob("*.py")) if path.is_file())
    if depth < 16:  # links can form a ring
        for marker in sorted(folder.glob("*/__init__.py")):
            yield from _python_files(marker.parent, depth + 1)


def unpack(code: Code, recipe: Mapping[str, Any], target: Path) -> str:
    """Write a folder for each table that has code. Returns a hash of them all."""
    digest = hashlib.sha256()
    target.mkdir(parents=True)
    for place, table in _tables(recipe):
        own = copy_of(place, path := table["path"], target)
        if own.name not in code.get(path, {}):
            raise BadInput(f"{place}.path", f"{path} was not sent along", "Use `rlctl submit`.")
        for name, content in sorted(code[path].items()):
            relative = PurePosixPath(name)
            is_code = relative.suffix in (_SUFFIXES[table["type"]] if name == own.name else (".py",))
            if relative.is_absolute() or ".." in relative.parts or not is_code or "\0" in name:
                raise BadInput(f"{place}.path", f"{name!r:.80} is no Python file beside it")
            file = own.parent / relative
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            digest.update(f"{own.parent.name} {name} {len(content)} ".encode() + content)
    for made in target.rglob("*"):
        sync(made)
    return digest.hexdigest()[:16]
