"""Replaces the trainers after one dies, and keeps the driver, reward processes, tools and sandbox."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rlctl.config.schema.recovery import Recovery
from rlctl.engine.workers.ray_group import RayWorkerGroup
from rlctl.run.checkpoints import CheckpointFolder


class TrainerReplacement:
    def __init__(self, trainers: RayWorkerGroup, checkpoints: Path) -> None:
        """Every task and thread that starts from now on belongs to the present trainers."""
        self._trainers, self._checkpoints = trainers, CheckpointFolder(checkpoints)
        self._replaced_at: int | None = None
        self._lasting_tasks = asyncio.all_tasks()
        self._threads = self._new_threads()

    def _new_threads(self) -> ThreadPoolExecutor:
        threads = ThreadPoolExecutor()
        asyncio.get_running_loop().set_default_executor(threads)
        return threads

    def _newest_checkpoint(self) -> int:
        return max(self._checkpoints.steps(), default=0)

    def is_possible(self, settings: Recovery) -> bool:
        """A second death with no new checkpoint is left to the daemon, which counts retries and backs off."""
        made_progress = self._replaced_at is None or self._newest_checkpoint() > self._replaced_at
        return settings.retries > 0 and made_progress and self._trainers.is_replaceable

    async def replace(self) -> None:
        """End the other ranks and every task that waits for them, and start new trainers."""
        await self._trainers.stop()
        while True:
            tasks = asyncio.all_tasks() - self._lasting_tasks
            if not tasks:
                break
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        # A thread may still be publishing a checkpoint, whose folder would be taken for a leftover.
        old_threads, self._threads = self._threads, self._new_threads()
        await asyncio.to_thread(old_threads.shutdown)
        self._replaced_at = self._newest_checkpoint()
        await self._trainers.start_again()
