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
from rlctl.engine.driver.mirror import Mirror
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.workers.group import WorkerGroup
from rlctl.engine.workers.parts.checkpoint_shards import CheckpointShards
from rlctl.run import checkpoints, events
from rlctl.run.checkpoints import CheckpointFolder, Digest, Manifest
from rlctl.system.files import write_atomically

_POLL_SECONDS = 0.1


class CheckpointManager:
    def __init__(
        self,
        folder: CheckpointFolder,
        trainers: WorkerGroup,
        edits: LiveEdits,
        recorder: Recorder,
        mirror: Mirror | None,
    ) -> None:
        self.folder = folder
        self._trainers, self._edits, self._recorder = trainers, edits, recorder
        self._mirror = mirror
        self._writing: asyncio.Task[None] | None = None
        self._newest: Manifest | None = None
        self._newest_is_full = True
        self._saved_at = time.monotonic()
        self.has_host_copy = False
        """Whether the train workers have a checkpoint in host memory."""

    def find_resumable(self) -> Manifest | None:
        """Return the newest checkpoint that the run can resume from, with every byte verified."""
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
            self._recorder.log(
                f"the checkpoint of step {step} is damaged, and was moved to {moved}", "warning"
            )
        return None

    def can_resume_at(self, step: int) -> bool:
        """Tell whether the run could resume at a step, once the checkpoint being written is published."""
        if not self._newest or self._newest.step == 0:
            return step == 0
        return self._newest_is_full and step == self._newest.step

    def _retention_rules(self, settings: Checkpoint) -> Checkpoint:
        if settings.save == "off":
            settings = settings.model_copy(update={"keep": 0, "keep_best": 0, "keep_every_steps": None})
        return self._edits.requested().retention_rules(settings)

    def is_due(self, step: int, score: float | None, settings: Checkpoint, *, last: bool) -> bool:
        if self._writing and self._writing.done():
            self._writing.result()  # a failure ends the attempt now, not at the next checkpoint
        if self._newest and self._newest.step == step:
            return False
        rules = self._retention_rules(settings)
        is_best = score is not None and self._is_among_best(Manifest(step, {}, score, {}), rules.keep_best)
        if step == 0:
            return is_best or self.folder.path(step).exists()
        overdue = time.monotonic() - self._saved_at >= 60 * rules.every_minutes
        return (
            (rules.save != "off" and (overdue or step % rules.every_steps == 0))
            or (last and rules.keep > 0)
            or (rules.keep_every_steps is not None and step % rules.keep_every_steps == 0)
            or step in self._edits.requested().spared
            or self.folder.path(step).exists()  # an earlier attempt left one with only weights
            or is_best
        )

    def _is_among_best(self, candidate: Manifest, count: int) -> bool:
        manifests = [*self.folder.manifests(), self._newest, candidate]
        rivals = {manifest.step: manifest for manifest in manifests if manifest}
        return candidate.step in checkpoints.best(rivals.values(), count)

    async def begin(
        self, manifest: Manifest, extra_files: dict[str, bytes], settings: Checkpoint, *, full: bool
    ) -> None:
        """Start writing a checkpoint, once any earlier one is published. `manifest` lists no files yet, and
        `extra_files` are the algorithm's."""
        await self.wait_published()
        # The name is unique, since a worker of an earlier attempt may live on, on a node that was cut off.
        partial = self.folder.root / f"partial-{secrets.token_hex(4)}"
        partial.mkdir(parents=True)
        self.has_host_copy = True
        await self._trainers.call_all(CheckpointShards.begin_save, partial, full)
        self._newest, self._newest_is_full = manifest, full
        self._saved_at = time.monotonic()
        self._writing = asyncio.create_task(self._finish(partial, manifest, extra_files, settings))

    async def _finish(
        self, partial: Path, manifest: Manifest, extra_files: dict[str, bytes], settings: Checkpoint
    ) -> None:
        step = manifest.step
        try:
            while True:
                shards = await self._trainers.call_all(CheckpointShards.poll_save)
                if None not in shards:
                    break
                await asyncio.sleep(_POLL_SECONDS)
            self.has_host_copy = False
            for digests in shards:
                manifest.files.update(digests or {})
            await asyncio.to_thread(self._publish, partial, manifest, extra_files)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(
                error.errno, f"{error.strerror}, in the checkpoint of step {step}", str(self.folder.root)
            ) from error
        self._recorder.log(f"step {step}: checkpoint saved")
        await self.prune(settings)

    def _publish(self, partial: Path, manifest: Manifest, extra_files: dict[str, bytes]) -> None:
        for name, data in extra_files.items():
            write_atomically(partial / name, data)
            manifest.files[name] = Digest(len(data), zlib.crc32(data))
        self._recorder.sync()  # a checkpoint must never be ahead of the history
        if self.folder.path(manifest.step).exists():
            shutil.rmtree(self.folder.withdraw(manifest.step))
        checkpoints.publish(partial, self.folder.path(manifest.step), manifest)

    async def wait_published(self) -> None:
        """Wait until the checkpoint that is being written is published."""
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def salvage(self, seconds: float) -> None:
        """Give a failing attempt some time to publish the checkpoint being written, which is still good."""
        with contextlib.suppress(Exception):
            async with asyncio.timeout(seconds):
                await self.wait_published()

    async def prune(self, settings: Checkpoint, final_step: int | None = None) -> None:
        manifests = self.folder.manifests()
        rules = self._retention_rules(settings)
        spared = self._edits.applied.held_steps | self._edits.requested().spared
        keep = checkpoints.steps_to_keep(
            [manifest for manifest in manifests if final_step is None or manifest.step <= final_step],
            rules,
            spared,
            unfinished=final_step is None,
        )
        withdrawn = [
            self.folder.withdraw(manifest.step) for manifest in manifests if manifest.step not in keep
        ]
        self._recorder.write(events.Checkpoints(self.folder.steps()))
        if self._mirror:
            self._mirror.update(rules, spared, finished=final_step is not None)
        for path in withdrawn:
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)
