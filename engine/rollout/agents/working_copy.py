"""An episode's own copy of the agent's files, so that no episode sees what another has written."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

_Signature = tuple[int, int, int] | None
"""A file's mode, size and time of modification, or None for a folder."""


class Original:
    """The run's copy of the agent's files, in which no agent ever runs."""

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
