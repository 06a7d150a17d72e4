"""An episode's own copy of a program's files, so that no episode sees what another has written.

The program is an agent or an MCP server.
"""

import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlctl.errors import BadInput

_Signature = tuple[int, int, int] | None
"""A file's mode, size and time of modification, or None for a folder."""


class Original:
    """The run's copy of a program's files, in which the program never runs."""

    def __init__(self, code: Path, source: Path) -> None:
        """`source` is the folder that was submitted."""
        self._code = code
        self._signatures = dict(_scan(code))
        self._node_modules = source / "node_modules"

    def restore(self, copy: Path) -> None:
        """Make a folder equal to the original. Only what differs is written, and compiled Python is kept."""
        copy.mkdir(parents=True, exist_ok=True)
        found = dict(_scan(copy))
        for name, signature in reversed(found.items()):
            if name not in self._signatures or self._signatures[name] != signature:
                if signature is None:
                    shutil.rmtree(copy / name)
                else:
                    (copy / name).unlink()
        for name, signature in self._signatures.items():
            if name not in found or found[name] != signature:
                if signature is None:
                    (copy / name).mkdir()
                else:
                    shutil.copy2(self._code / name, copy / name)
        if self._node_modules.is_dir():  # like Python's libraries, these stay where they are installed
            (copy / "node_modules").symlink_to(self._node_modules)


def _scan(folder: Path, prefix: str = "") -> Iterator[tuple[str, _Signature]]:
    """Yield each entry's relative path and signature, with a folder before its entries."""
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            status = entry.stat(follow_symlinks=False)
            if not stat.S_ISDIR(status.st_mode):
                yield name, (status.st_mode, status.st_size, status.st_mtime_ns)
            elif entry.name != "__pycache__":
                if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:  # else its entries could not be removed
                    Path(entry.path).chmod(stat.S_IRWXU)
                yield name, None
                yield from _scan(Path(entry.path), f"{name}/")


def resolve_command(
    place: str, command: Sequence[str], code: Path, source: Path, search_path: str
) -> list[str]:
    """Return the command with its program as a path. Raises BadInput if there is no such program.

    A relative path starts at the run's copy `code`. If the program was not copied, as a virtual environment's
    is not, the path starts at the submitted folder `source`.
    """
    program, *arguments = command
    if "/" not in program:
        found = shutil.which(program, path=search_path)
        if not found and program in ("python", "python3"):
            found = sys.executable
    elif not program.startswith(("/", "../")) and os.path.isfile(code / program):  # noqa: PTH113 (it never raises)
        found = program
    else:
        found = shutil.which(source / os.path.expanduser(program))  # noqa: PTH111 (nor does this)
    if not found:
        raise BadInput(
            place,
            f"there is no program {program!r:.200}",
            'List a program and its arguments, as in ["python", "main.py"]. No shell is used.',
        )
    return [str(found), *arguments]
