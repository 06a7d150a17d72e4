"""A run's checkpoints. Each is published by a rename, so it is whole or absent."""

import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from rlctl.errors import RlctlError
from rlctl.paths import sync, write_whole

FORMAT = 1
_MANIFEST = "manifest.json"


class Manifest(msgspec.Struct, frozen=True):
    step: int
    state: dict[str, Any]
    """The algorithm's."""
    files: dict[str, int]
    """The size of each file that the trainers wrote."""
    format: int = FORMAT


class CheckpointFolder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def path(self, step: int) -> Path:
        return self._root / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._root.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def manifest(self, step: int) -> Manifest | None:
        """None if the checkpoint is damaged."""
        folder = self.path(step)
        try:
            fields = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=dict[str, Any])
            if fields.get("format") != FORMAT:
                raise RlctlError(str(folder), "it was written by a newer rlctl", "Upgrade rlctl.")
            manifest = msgspec.convert(fields, Manifest)
            whole = all((folder / name).stat().st_size == size for name, size in manifest.files.items())
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return manifest if whole else None

    async def save(
        self, step: int, state: dict[str, Any], write: Callable[[Path], Awaitable[object]]
    ) -> None:
        """`write` fills a folder with the tensors, and syncs them."""
        partial = self._root / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            await write(partial)
            files = {path.name: path.stat().st_size for path in sorted(partial.iterdir())}
            write_whole(partial / _MANIFEST, msgspec.json.encode(Manifest(step, state, files)))
            partial.rename(self.path(step))
            sync(self._root)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise RlctlError(
                f"checkpoint of step {step}",
                f"it could not be written to {self._root} ({error.strerror or error})",
                "Make room, then `rlctl resume`. Earlier checkpoints are untouched.",
            ) from error

    def set_aside(self, step: int) -> Path:
        """Take a damaged checkpoint out of use, without destroying what is left of it."""
        target = self._root / f"damaged-{step:06}"
        shutil.rmtree(target, ignore_errors=True)
        return self.path(step).rename(target)

    def prune(self, keep: int) -> None:
        doomed = self._root / "pruned"
        for step in self.steps()[:-keep]:
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(self.path(step).rename(doomed))
