"""A run's copy of its reward code: each reward's file, and the Python files and packages beside it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from rlctl.errors import BadInput
from rlctl.paths import sync
from rlctl.protocol import Code

MAX_BYTES = 2**26


def _paths(recipe: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    return ((index, one["path"]) for index, one in enumerate(recipe["reward"]) if one["type"] == "python")


def collect(recipes: Iterable[Mapping[str, Any]]) -> Code:
    keys = {path: f"reward.{index}.path" for recipe in recipes for index, path in _paths(recipe)}
    return {path: _read(key, Path(path)) for path, key in keys.items()}


def stored(recipe: Mapping[str, Any], folder: Path) -> Code:
    """What `unpack` wrote."""
    copies = {path: folder / str(index) / Path(path).name for index, path in _paths(recipe)}
    return {path: _read("reward", copy) for path, copy in copies.items()}


def _read(key: str, path: Path) -> dict[str, bytes]:
    if not path.is_file() or path.suffix != ".py":
        raise BadInput(
            key, f"there is no Python file {path}", "Check the path. It starts at the recipe's folder."
        )
    files, total = {}, 0
    for source in _python_files(path.parent):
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
    """Write a folder for each of the recipe's Python rewards, by its number. Returns a hash of them all."""
    digest = hashlib.sha256()
    target.mkdir(parents=True)
    for index, path in _paths(recipe):
        if Path(path).name not in code.get(path, {}):
            raise BadInput(f"reward.{index}.path", f"{path} was not sent along", "Use `rlctl submit`.")
        for name, content in sorted(code[path].items()):
            relative = PurePosixPath(name)
            if relative.is_absolute() or ".." in relative.parts or relative.suffix != ".py" or "\0" in name:
                raise BadInput(f"reward.{index}.path", f"{name!r:.80} is no Python file beside it")
            file = target / str(index) / relative
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            digest.update(f"{index} {name} {len(content)} ".encode() + content)
    for made in target.rglob("*"):
        sync(made)
    return digest.hexdigest()[:16]
