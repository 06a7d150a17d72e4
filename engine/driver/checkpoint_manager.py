"""The driver's side of checkpoints: which steps get one, writing it in the background, and pruning."""

import asyncio
import contextlib
import secrets
import shutil
import time
import zlib
from pathlib import Path

from rlctl.config.schema.checkpoint import Checkpoint
from rlctl.engine.driver.live_edits import LiveEdits
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.workers.group import WorkerGroup, on_all
from rlctl.run import checkpoints, events
from rlctl.run.checkpoints import CheckpointFolder, Digest, Manifest
from rlctl.system.files import write_atomically

_POLL_SECONDS = 0.1


class CheckpointManager:
    def __init__(
        self, folder: CheckpointFolder, workers: WorkerGroup, editor: LiveEdits, record: Recorder
    ) -> None:
        self.folder, self._workers, self._editor, self._record = folder, workers, editor, record
        self._writing: asyncio.Task[None] | None = None
        self._newest: Manifest | None = None
        self._newest_is_full = True
        self._saved_at = time.monotonic()
        self.holds_a_copy = False
        """Whether the workers have a checkpoint in host memory."""

    def find_whole(self) -> Manifest | None:
        """The newest checkpoint that a run can go on from, with every byte verified."""
        for leftover in self.folder.leftovers():
            shutil.rmtree(leftover, ignore_errors=True)
        for step in reversed(self.folder.steps()):
            manifest = checkpoints.read_manifest(self.folder.path(step))
            if manifest and not manifest.resumable:
                continue
            if manifest and checkpoints.verify(self.folder.path(step)):
                self._newest = manifest
                return manifest
            moved = self.folder.set_aside(step)
            self._record.log(f"the checkpoint of step {step} is damaged, and was moved to {moved}", "warning")
        return None

    def can_resume_at(self, step: int) -> bool:
        """Once what is being written is published."""
        if not self._newest or self._newest.step == 0:
            return step == 0
        return self._newest_is_full and step == self._newest.step

    def _rules(self, settings: Checkpoint) -> Checkpoint:
        nothing = {"keep": 0, "keep_best": 0, "keep_every_steps": None} if settings.save == "off" else {}
        return self._editor.orders().widen(settings.model_copy(update=nothing))

    def is_due(self, step: int, score: float | None, settings: Checkpoint, *, last: bool) -> bool:
        if self._writing and self._writing.done():
            self._writing.result()  # a failure ends the attempt now, not at the next checkpoint
        if self._newest and self._newest.step == step:
            return False
        rules = self._rules(settings)
        is_best = score is not None and self._is_among_the_best(
            Manifest(step, {}, score, {}), rules.keep_best
        )
        if step == 0:
            return is_best or self.folder.path(step).exists()
        overdue = time.monotonic() - self._saved_at >= 60 * rules.every_minutes
        return (
            (rules.save != "off" and (overdue or step % rules.every_steps == 0))
            or (last and rules.keep > 0)
            or (rules.keep_every_steps is not None and step % rules.keep_every_steps == 0)
            or step in self._editor.orders().spared
            or self.folder.path(step).exists()  # of weights only, from an attempt that this one replaces
            or is_best
        )

    def _is_among_the_best(self, candidate: Manifest, count: int) -> bool:
        rivals = {one.step: one for one in filter(None, [*self.folder.manifests(), self._newest, candidate])}
        return candidate.step in checkpoints.best(rivals.values(), count)

    async def begin(
        self, manifest: Manifest, own: dict[str, bytes], settings: Checkpoint, *, full: bool
    ) -> None:
        """Returns at once, unless an earlier one is unfinished. `manifest` has all but the files, of which
        `own` are the algorithm's."""
        await self.settle()
        # A name of its own, since a worker of an earlier attempt may live on, on a node that was cut off.
        partial = self.folder.root / f"partial-{secrets.token_hex(4)}"
        partial.mkdir(parents=True)
        self.holds_a_copy = True
        await on_all(self._workers, "begin_save", partial, full)
        self._newest, self._newest_is_full, self._saved_at = manifest, full, time.monotonic()
        self._writing = asyncio.create_task(self._finish(partial, manifest, own, settings))

    async def _finish(
        self, partial: Path, manifest: Manifest, own: dict[str, bytes], settings: Checkpoint
    ) -> None:
        step = manifest.step
        try:
            shares: list[dict[str, Digest] | None]
            while None in (shares := await on_all(self._workers, "saved")):
                await asyncio.sleep(_POLL_SECONDS)
            self.holds_a_copy = False
            for share in filter(None, shares):
                manifest.files.update(share)
            await asyncio.to_thread(self._publish, partial, manifest, own)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(
                error.errno, f"{error.strerror}, in the checkpoint of step {step}", str(self.folder.root)
            ) from error
        self._record.log(f"step {step}: checkpoint saved")
        await self.prune(settings)

    def _publish(self, partial: Path, manifest: Manifest, own: dict[str, bytes]) -> None:
        for name, data in own.items():
            write_atomically(partial / name, data)
            manifest.files[name] = Digest(len(data), zlib.crc32(data))
        self._record.sync()  # a checkpoint must never be ahead of the history
        if self.folder.path(manifest.step).exists():
            shutil.rmtree(self.folder.withdraw(manifest.step))
        checkpoints.publish(partial, self.folder.path(manifest.step), manifest)

    async def settle(self) -> None:
        """Wait until the checkpoint that is being written is published."""
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def salvage(self, seconds: float) -> None:
        """The attempt is failing, but the checkpoint that is being written is still good."""
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.settle(), seconds)

    async def prune(self, settings: Checkpoint, final_step: int | None = None) -> None:
        manifests = self.folder.manifests()
        kept = checkpoints.worth_keeping(
            [one for one in manifests if final_step is None or one.step <= final_step],
            self._rules(settings),
            self._editor.ledger.held_steps | self._editor.orders().spared,
            unfinished=final_step is None,
        )
        doomed = [self.folder.withdraw(one.step) for one in manifests if one.step not in kept]
        self._record.write(events.Checkpoints(self.folder.steps()))
        for path in doomed:
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)
