"""Chooses the files of an agent's or an MCP server's folder that a run keeps a copy of."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlctl.errors import BadInput

MAX_BYTES = 2**26
MAX_ENTRIES = 10_000
COPIED = (
    "The copy has source files, text files of up to 1 MiB and the files that the command names, "
    "but nothing hidden."
)
_MAX_TEXT_BYTES = 2**20
_MAX_VISITED = 200_000
_SOURCE = {".py", ".sh", ".bash", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".lua", ".go", ".jl"}
_TEXT = {
    *(".txt", ".md", ".rst", ".prompt", ".j2", ".jinja", ".jinja2", ".tmpl", ".html", ".xml", ".sql"),
    *(".json", ".jsonl", ".csv", ".tsv", ".toml", ".yaml", ".yml", ".ini", ".cfg", ".conf"),
}
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
_FOLDER_MARKERS = {"pyvenv.cfg", "conda-meta"}
_RUN_MARKERS = {"environment.json", "plan.json"}
_FIX = "Give the program a folder of its own, and refer to its data by absolute paths."


def is_program(content: bytes) -> bool:
    """Whether a file's copy is made executable. The content decides, since no file mode is sent along."""
    return content.startswith((b"#!", b"\x7fELF"))


def read_folder(place: str, folder: Path, named: Sequence[str]) -> dict[str, bytes]:
    """Return the contents of the files to copy, by relative path. A subfolder's path ends in a slash.

    A file among `named` is copied whatever its type.
    """
    if not folder.is_dir():
        raise BadInput(place, f"there is no folder {folder}", "Check the path.")
    wanted = {os.path.normpath(name) for name in named}
    files: dict[str, bytes] = {}
    total = 0
    for visited, path in enumerate(_walk(folder, {folder.resolve()}, is_top=True)):
        if visited > _MAX_VISITED or len(files) > MAX_ENTRIES:
            raise BadInput(place, f"{folder} has too many files to copy", _FIX)
        name = str(path.relative_to(folder))
        if path.is_dir():
            files[f"{name}/"] = b""
        elif name in wanted or _is_small_or_source(path):
            total += path.stat().st_size
            if total > MAX_BYTES:
                raise BadInput(place, f"{folder} has over 64 MiB of code and text", _FIX)
            try:
                files[name] = path.read_bytes()
            except PermissionError:
                raise BadInput(
                    place, f"{path} cannot be read", "Change its permissions, or move it."
                ) from None
    return files


def _walk(folder: Path, ancestors: set[Path], *, is_top: bool = False) -> Iterator[Path]:
    """Yield the visible files and folders, except those of a virtual environment, a run or a model."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except PermissionError:
        return
    if not is_top:
        if _is_generated({entry.name for entry in entries}):
            return
        yield folder
    for entry in entries:
        if entry.name.startswith(".") or not entry.name.isprintable() or entry.name in _SKIPPED_FOLDERS:
            continue
        path = folder / entry.name
        if os.path.isfile(path):  # noqa: PTH113 (it never raises)
            yield path
        elif os.path.isdir(path) and path.resolve() not in ancestors:  # noqa: PTH112 (nor does this)
            yield from _walk(path, ancestors | {path.resolve()})


def _is_generated(names: set[str]) -> bool:
    has_weights = any(name.endswith(".safetensors") for name in names)
    is_run = "code" in names and bool(names & _RUN_MARKERS)
    return has_weights or is_run or bool(names & _FOLDER_MARKERS)


def _is_small_or_source(path: Path) -> bool:
    if path.suffix in _SOURCE:
        return True
    is_script = not path.suffix and os.access(path, os.X_OK)
    return (is_script or path.suffix.lower() in _TEXT) and path.stat().st_size <= _MAX_TEXT_BYTES
