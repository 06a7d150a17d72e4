"""A run's checkpoints on disk. Each is published by a rename, so it is whole or absent."""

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

FORMAT = 1
WEIGHTS, OPTIMIZER = "weights", "optimizer"
"""Each rank writes `KIND-RANK.safetensors`. An algorithm may add kinds: a critic's, or copies of weights."""
_MANIFEST = "manifest.json"


class Digest(msgspec.Struct, frozen=True):
    size: int
    crc32: int


class Manifest(msgspec.Struct, frozen=True):
    step: int
    state: dict[str, Any]
    """The algorithm's and the guards'."""
    score: float | None
    """Of the step's evaluation: its `eval/reward`, or with none, minus its loss."""
    files: dict[str, Digest]
    format: int = FORMAT

    @property
    def resumable(self) -> bool:
        return any(name.startswith(OPTIMIZER) for name in self.files)


def read_manifest(folder: Path) -> Manifest | None:
    """None if it is damaged."""
    try:
        fields = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=dict[str, Any])
        if fields.get("format", FORMAT) != FORMAT:
            raise too_new(folder)
        return msgspec.convert(fields, Manifest)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def verify(folder: Path, kind: str = "") -> Manifest | None:
    """Read every byte of a checkpoint, or of one kind of its files. None if any is not as it was written."""

    def digest(name: str) -> Digest:
        crc = 0
        with (folder / name).open("rb", buffering=0) as file:
            while chunk := file.read(2**24):
                crc = zlib.crc32(chunk, crc)
                note_progress()
            return Digest(file.tell(), crc)

    if (manifest := read_manifest(folder)) is None:
        return None
    wanted = {name: written for name, written in manifest.files.items() if name.startswith(kind)}
    try:
        with ThreadPoolExecutor(8) as pool:
            return manifest if list(pool.map(digest, wanted)) == list(wanted.values()) else None
    except FileNotFoundError:
        return None


def share(source: Path, target: Path, kind: str = "") -> None:
    """Give another run its own names for a checkpoint's files, which pruning the source then leaves alone."""
    if (manifest := read_manifest(source)) is None:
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
    except OSError:  # another disk, or one without hard links
        sync(Path(shutil.copyfile(source, target)))


def publish(partial: Path, target: Path, manifest: Manifest) -> None:
    """The files in `partial` have been synced."""
    write_atomically(partial / _MANIFEST, msgspec.json.encode(manifest))
    partial.rename(target)
    sync(target.parent)


def best(manifests: Iterable[Manifest], count: int) -> list[int]:
    """The steps with the highest scores. Of two that are equal, the later."""
    scored = sorted(((one.score, one.step) for one in manifests if one.score is not None), reverse=True)
    return [step for _, step in scored[:count]]


def worth_keeping(
    manifests: Collection[Manifest], settings: "Checkpoint", spared: Collection[int], *, unfinished: bool
) -> set[int]:
    """The newest, the best, the milestones, those spared, and the one that an unfinished run goes on from."""
    # Step 0 is the starting model, which is kept only while it is among the best, or is spared.
    trained = sorted((manifest.step for manifest in manifests if manifest.step > 0), reverse=True)
    kept = {*spared, *trained[: settings.keep], *best(manifests, settings.keep_best)}
    if settings.keep_every_steps:
        kept |= {step for step in trained if step % settings.keep_every_steps == 0}
    resumable = [manifest.step for manifest in manifests if manifest.resumable]
    if unfinished and resumable:
        kept.add(max(resumable))
    return kept & {manifest.step for manifest in manifests}


class CheckpointFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.root.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def manifests(self) -> list[Manifest]:
        return [manifest for step in self.steps() if (manifest := read_manifest(self.path(step)))]

    def leftovers(self) -> list[Path]:
        """Of saves and removals that were cut short."""
        return [*self.root.glob("partial*"), *self.root.glob("pruned*")]

    def set_aside(self, step: int) -> Path:
        """Take a damaged checkpoint out of use, without destroying what is left of it."""
        target = self.root / f"damaged-{step:06}"
        shutil.rmtree(target, ignore_errors=True)
        return self.path(step).rename(target)

    def withdraw(self, step: int) -> Path:
        """Make a checkpoint absent in an instant. Returns its files' new place, to be deleted at leisure."""
        doomed = self.root / f"pruned-{step:06}"
        shutil.rmtree(doomed, ignore_errors=True)
        return self.path(step).rename(doomed)


def is_step(text: str) -> bool:
    return text.isdecimal() and len(text) <= 10
