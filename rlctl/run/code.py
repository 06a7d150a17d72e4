"""Copies the user's code into a run: each reward's, tool's and plug-in's file, and the Python beside it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from rlctl.errors import BadInput
from rlctl.system.files import sync

MAX_BYTES = 2**26
_SUFFIXES = {"python": (".py",), "environment": (".py",), "plugin": (".py",), "verl": (".yaml", ".yml")}


Code = dict[str, dict[str, bytes]]
"""For each file that a recipe names, the contents of it and its neighbours, by their relative paths."""


class CodeFile(NamedTuple):
    """A file of the user's code that a recipe names."""

    place: str
    """The recipe's table that names the file, such as `reward.0`."""
    type: str
    path: str


def code_files(recipe_table: Mapping[str, Any]) -> Iterator[CodeFile]:
    """List the files of code in a recipe, given as the table that a plan stores and the daemon reports."""
    for kind in ("reward", "tool"):
        for index, table in enumerate(recipe_table.get(kind, ())):
            if table["type"] in _SUFFIXES and "path" in table:
                yield CodeFile(f"{kind}.{index}", table["type"], table["path"])
    if path := recipe_table.get("plugin", {}).get("path"):
        yield CodeFile("plugin", "plugin", path)


def copy_of(place: str, path: str, folder: Path) -> Path:
    """Return where `unpack` puts the file that a table names."""
    return folder / place.removeprefix("reward.") / Path(path).name


def collect(recipe_tables: Iterable[Mapping[str, Any]]) -> Code:
    """Read all the code that some recipes name."""
    return read_files(file for table in recipe_tables for file in code_files(table))


def read_files(files: Iterable[CodeFile]) -> Code:
    by_path = {file.path: file for file in files}
    return {path: _read(f"{file.place}.path", file.type, Path(path)) for path, file in by_path.items()}


def stored(recipe_table: Mapping[str, Any], folder: Path) -> Code:
    """Read back what `unpack` wrote."""
    return {
        file.path: _read(file.place, file.type, copy_of(file.place, file.path, folder))
        for file in code_files(recipe_table)
    }


def _read(key: str, kind: str, path: Path) -> dict[str, bytes]:
    if not path.is_file() or path.suffix not in _SUFFIXES[kind]:
        cause = f"there is no {'YAML' if kind == 'verl' else 'Python'} file {path}"
        raise BadInput(key, cause, "Check the path. It starts at the recipe's folder.")
    files = {}
    total = 0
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
    if depth < 16:  # symlinks can form a cycle
        for marker in sorted(folder.glob("*/__init__.py")):
            yield from _python_files(marker.parent, depth + 1)


def unpack(code: Code, recipe_table: Mapping[str, Any], target: Path) -> str:
    """Write a folder for each table that names code, and return a hash of all the code."""
    digest = hashlib.sha256()
    target.mkdir(parents=True)
    for place, kind, path in code_files(recipe_table):
        main_file = copy_of(place, path, target)
        if main_file.name not in code.get(path, {}):
            raise BadInput(f"{place}.path", f"{path} was not sent along", "Use `rlctl submit`.")
        for name, content in sorted(code[path].items()):
            relative = PurePosixPath(name)
            is_code = relative.suffix in (_SUFFIXES[kind] if name == main_file.name else (".py",))
            if relative.is_absolute() or ".." in relative.parts or not is_code or "\0" in name:
                raise BadInput(f"{place}.path", f"{name!r:.80} is not a Python file beside it")
            file = main_file.parent / relative
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            digest.update(f"{main_file.parent.name} {name} {len(content)} ".encode() + content)
    for written in target.rglob("*"):
        sync(written)
    return digest.hexdigest()[:16]
