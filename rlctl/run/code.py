"""Copies the user's code into a run.

A reward, a tool or a plug-in is copied with the Python beside it. `agent_files` chooses the files of an agent
or an MCP server.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from rlctl.errors import BadInput
from rlctl.run.agent_files import MAX_BYTES, is_program, read_folder
from rlctl.system.files import sync

_SUFFIXES = {"python": (".py",), "environment": (".py",), "plugin": (".py",), "verl": (".yaml", ".yml")}


Code = dict[str, dict[str, bytes]]
"""For each file that a recipe names, the contents of it and its neighbours, by their relative paths."""


class CodeFile(NamedTuple):
    """A file of the user's code that a recipe names."""

    place: str
    """The recipe's table that names the file, such as `reward.0`."""
    type: str
    path: str
    """For the type `command`, this is the program's folder."""
    arguments: tuple[str, ...] = ()
    """The command of an agent or an MCP server, which may name files."""

    @property
    def copies_folder(self) -> bool:
        return self.place == "agent" or self.type == "command"

    @property
    def key(self) -> str:
        """The file's key in `Code`. A program's copy is larger than that of a reward in the same file."""
        return repr((self.path, *self.arguments)) if self.copies_folder else self.path


def code_files(recipe_table: Mapping[str, Any]) -> Iterator[CodeFile]:
    """List the files of code in a recipe, given as the table that a plan stores and the daemon reports."""
    for kind in ("reward", "tool"):
        for index, table in enumerate(recipe_table.get(kind, ())):
            if table["type"] in _SUFFIXES and table.get("path"):
                yield CodeFile(f"{kind}.{index}", table["type"], table["path"])
            elif table["type"] == "mcp" and table.get("command"):
                yield CodeFile(f"{kind}.{index}", "command", table["folder"], tuple(table["command"]))
    if path := recipe_table.get("plugin", {}).get("path"):
        yield CodeFile("plugin", "plugin", path)
    agent = recipe_table.get("agent", {})
    if agent.get("path"):
        yield CodeFile("agent", "python", agent["path"])
    elif agent.get("command"):
        yield CodeFile("agent", "command", agent["folder"] or ".", tuple(agent["command"]))


def copy_of(place: str, path: str, folder: Path) -> Path:
    """Return where `unpack` puts the file that a table names."""
    return _folder_of(place, folder) / Path(path).name


def _folder_of(place: str, folder: Path) -> Path:
    return folder / place.removeprefix("reward.")


def collect(recipe_tables: Iterable[Mapping[str, Any]]) -> Code:
    """Read all the code that some recipes name."""
    return read_files(file for table in recipe_tables for file in code_files(table))


def read_files(files: Iterable[CodeFile]) -> Code:
    by_key = {file.key: file for file in files}
    return {key: _read(file, Path(file.path)) for key, file in by_key.items()}


def stored(recipe_table: Mapping[str, Any], folder: Path) -> Code:
    """Read back what `unpack` wrote."""
    return {file.key: _read(file, _copy(file, folder)) for file in code_files(recipe_table)}


def _copy(file: CodeFile, folder: Path) -> Path:
    return (
        _folder_of(file.place, folder) if file.type == "command" else copy_of(file.place, file.path, folder)
    )


def _read(file: CodeFile, path: Path) -> dict[str, bytes]:
    if file.type == "command":
        return read_folder(f"{file.place}.folder", path, file.arguments)
    key = f"{file.place}.path"
    if not path.is_file() or path.suffix not in _SUFFIXES[file.type]:
        cause = f"there is no {'YAML' if file.type == 'verl' else 'Python'} file {path}"
        raise BadInput(key, cause, "Check the path. It starts at the recipe's folder.")
    if file.place == "agent":
        return read_folder(key, path.parent, [path.name])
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
    for file in code_files(recipe_table):
        place, is_command = f"{file.place}.path", file.type == "command"
        folder = _folder_of(file.place, target)
        if file.key not in code or not (is_command or Path(file.path).name in code[file.key]):
            raise BadInput(place, f"{file.path} was not sent along", "Use `rlctl submit`.")
        folder.mkdir()
        for name, content in sorted(code[file.key].items()):
            if not _may_hold(file, name):
                raise BadInput(place, f"{name!r:.80} is not a Python file beside it")
            _write(folder, name, content)
            digest.update(f"{folder.name} {name} {len(content)} ".encode() + content)
    for written in target.rglob("*"):
        sync(written)
    return digest.hexdigest()[:16]


def _may_hold(file: CodeFile, name: str) -> bool:
    """Whether a table's copy may hold a file with this relative path, which a remote client has sent."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or not relative.parts or ".." in relative.parts or "\0" in name:
        return False
    if file.copies_folder:
        return True
    return relative.suffix in (_SUFFIXES[file.type] if name == Path(file.path).name else (".py",))


def _write(folder: Path, name: str, content: bytes) -> None:
    path = folder / name
    if name.endswith("/"):
        path.mkdir(parents=True, exist_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if is_program(content):
        path.chmod(0o700)
