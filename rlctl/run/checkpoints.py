"""Stores a run's checkpoints on disk. Each is published by a rename, so it is complete or absent."""

import os
import shutil
import zlib
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rlctl.errors import BadInput, too_new
from rlctl.system.files import sync, write_atomically
from rlctl.system.liveness import note_progress

if TYPE_CHECKING:
    from rlctl.config.schema.checkpoint import Checkpoint

FORMAT = 2
"""In format 1, a rank's rows follow the previous rank's. In format 2, each file says where its rows are."""
WEIGHTS, OPTIMIZER = "weights", "optimizer"
"""Each rank writes `KIND-RANK.safetensors`. An algorithm may add kinds: a critic's, or copies of weights."""
MANIFEST = "manifest.json"


class Digest(msgspec.Struct, frozen=True):
    size: int
    crc32: int


class Manifest(msgspec.Struct, frozen=True):
    step: int
    state: dict[str, Any]
    """The state of the algorithm and of the guards."""
    score: float | None
    """The step's `eval/reward` or `checkpoint.best_metric`. Without a reward, minus its evaluation loss."""
    files: dict[str, Digest]
    format: int = FORMAT

    @property
    def resumable(self) -> bool:
        return any(name.startswith(OPTIMIZER) for name in self.files)


def read_manifest(folder: Path) -> Manifest | None:
    """Read a checkpoint's manifest, or return None if it is missing or damaged."""
    try:
        fields = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, Any])
        if fields.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise too_new(folder)
        return msgspec.convert(fields, Manifest)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def verify(folder: Path, kind: str = "") -> Manifest | None:
    """Verify the checksums of a checkpoint's files, or of one kind of them. Return None if any differs."""

    def digest(name: str) -> Digest:
        crc = 0
        with (folder / name).open("rb", buffering=0) as file:
            for chunk in iter(lambda: file.read(2**24), b""):
                crc = zlib.crc32(chunk, crc)
                note_progress()
            return Digest(file.tell(), crc)

    manifest = read_manifest(folder)
    if manifest is None:
        return None
    wanted = {name: written for name, written in manifest.files.items() if name.startswith(kind)}
    try:
        with ThreadPoolExecutor(8) as pool:
            return manifest if list(pool.map(digest, wanted)) == list(wanted.values()) else None
    except FileNotFoundError:
        return None


def link_checkpoint(source: Path, target: Path, kind: str = "") -> None:
    """Hard-link or copy a checkpoint into another run's folder, so that pruning the source leaves it."""
    manifest = read_manifest(source)
    if manifest is None:
        raise BadInput(str(source), "this checkpoint is damaged or gone", "Choose another step.")
    files = {name: digest for name, digest in manifest.files.items() if name.startswith(kind)}
    partial = target.with_name("partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    for name in files:
        link_or_copy(source / name, partial / name)
    publish(partial, target, msgspec.structs.replace(manifest, files=files))


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or no support for hard links
        sync(Path(shutil.copyfile(source, target)))


def publish(partial: Path, target: Path, manifest: Manifest) -> None:
    """Write the manifest, and rename the folder. The caller has synced the files in `partial`."""
    write_atomically(partial / MANIFEST, msgspec.json.encode(manifest))
    partial.rename(target)
    sync(target.parent)


def best(manifests: Iterable[Manifest], count: int) -> list[int]:
    """Return the steps with the highest scores. The later step wins a tie."""
    scored = [(manifest.score, manifest.step) for manifest in manifests if manifest.score is not None]
    return [step for _, step in sorted(scored, reverse=True)[:count]]


def steps_to_keep(
    manifests: Collection[Manifest], settings: "Checkpoint", spared: Collection[int], *, unfinished: bool
) -> set[int]:
    """Choose the steps to keep: the newest, best and spared, milestones, and an unfinished run's resume
    point."""
    # Step 0 is the starting model, which is kept only while it is among the best, or is spared.
    trained = sorted((manifest.step for manifest in manifests if manifest.step > 0), reverse=True)
    keep = {*spared, *trained[: settings.keep], *best(manifests, settings.keep_best)}
    if settings.keep_every_steps:
        keep |= {step for step in trained if step % settings.keep_every_steps == 0}
    resumable = [manifest.step for manifest in manifests if manifest.resumable]
    if unfinished and resumable:
        keep.add(max(resumable))
    return keep & {manifest.step for manifest in manifests}


class CheckpointFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.root.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def manifests(self) -> list[Manifest]:
        manifests = (read_manifest(self.path(step)) for step in self.steps())
        return [manifest for manifest in manifests if manifest]

    def leftovers(self) -> list[Path]:
        """Return the folders that interrupted saves and deletions have left behind."""
        return [*self.root.glob("partial*"), *self.root.glob("pruned*")]

    def set_aside(self, step: int) -> Path:
        """Take a damaged checkpoint out of use, without destroying what is left of it."""
        target = self.root / f"damaged-{step:06}"
        shutil.rmtree(target, ignore_errors=True)
        return self.path(step).rename(target)

    def withdraw(self, step: int) -> Path:
        """Remove a checkpoint atomically by a rename, and return the folder for the caller to delete."""
        trash = self.root / f"pruned-{step:06}"
        shutil.rmtree(trash, ignore_errors=True)
        return self.path(step).rename(trash)


def is_step(text: str) -> bool:
    return text.isdecimal() and len(text) <= 10
