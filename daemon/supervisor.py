"""Starting drivers, taking in their journals, and clearing up after them."""

import asyncio
import logging
import os
import signal
import subprocess
from itertools import islice
from pathlib import Path

from rlctl import journal, locks, processes
from rlctl.daemon.cluster import Cluster
from rlctl.daemon.queries import Queries
from rlctl.daemon.scheduler import schedule
from rlctl.daemon.store import Store
from rlctl.environment import Environment, python
from rlctl.errors import BadInput, RlctlError, describe
from rlctl.events import Ended
from rlctl.machine import Slots
from rlctl.paths import RunFolder
from rlctl.processes import ATTEMPT_TAG
from rlctl.protocol import Run

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_ENTRIES_AT_ONCE = 200  # requests are answered in between
_RESUME = "`rlctl resume` goes on from the last checkpoint."


class Supervisor:
    def __init__(self, store: Store, queries: Queries, cluster: Cluster, *, draining: bool) -> None:
        self._store, self._queries, self._cluster = store, queries, cluster
        self.capacity = cluster.capacity
        self._draining = draining
        self._watches: dict[str, asyncio.Task[None]] = {}

    def free(self) -> Slots:
        free = self.capacity
        for run in self._queries.runs_in("starting", "running"):
            free -= run.demand
        return free

    def adopt(self) -> None:
        """Take over the attempts of an earlier daemon, whether their drivers still live or not."""
        for run in self._queries.runs_in("starting", "running"):
            self._watch(run, self._store.last_attempt(run.id), launch=False)
        self.schedule()

    def schedule(self) -> None:
        if self._draining:
            return
        queue = {run.id: run for run in self._queries.runs_in("queued")}
        decision = schedule({id: run.demand for id, run in queue.items()}, self.capacity, self.free())
        for id in decision.start:
            self._watch(queue[id], self._store.begin_attempt(id), launch=True)
        for id, reason in decision.waiting.items():
            if reason != queue[id].reason:
                self._store.set_state(id, "queued", reason)

    def steer(self, run: Run, action: str) -> None:
        if action == "resume":
            if run.active or run.state == "succeeded":
                raise BadInput(
                    run.id, f"the run is {run.state}", "Only a paused, failed or cancelled run resumes."
                )
            self.capacity.require(run.demand)
            self._store.requeue(run.id)
        elif run.id in self._watches:
            if self._store.wish(run.id) != "cancelled":
                self._store.set_wish(run.id, "paused" if action == "pause" else "cancelled")
        elif run.state in ("queued", "paused"):
            self._store.set_state(run.id, "paused" if action == "pause" else "cancelled")
        elif not (run.state == "cancelled" and action == "cancel"):
            raise BadInput(run.id, f"the run has already {'been ' * (run.state == 'cancelled')}{run.state}")
        self.schedule()

    async def pause_all(self, grace_seconds: float) -> None:
        """Start nothing more. A run that does not reach a checkpoint in time keeps its last one."""
        self._draining = True
        for run in self._queries.runs_in("starting", "running"):
            self.steer(run, "pause")
        if self._watches:
            await asyncio.wait(self._watches.values(), timeout=grace_seconds)
        while self._watches:
            for run in self._queries.runs_in("starting", "running"):
                await self._end_processes(RunFolder(Path(run.dir)))
            await asyncio.sleep(_POLL_SECONDS)

    def _watch(self, run: Run, attempt: int, *, launch: bool) -> None:
        self._watches[run.id] = asyncio.create_task(self._supervise(run, attempt, launch=launch))

    async def _supervise(self, run: Run, attempt: int, *, launch: bool) -> None:
        folder = RunFolder(Path(run.dir))
        try:
            driver = await self._launch(run, folder, attempt) if launch else None
            await self._follow(run, folder, attempt)
            status = await asyncio.to_thread(driver.wait) if driver else None
            end = self._store.last_word(run.id, attempt) or self._explain_silence(
                run, folder, attempt, status
            )
        except Exception as error:
            log.exception("run %s", run.id)
            end = Ended("failed", str(error) if isinstance(error, RlctlError) else describe(error))
        while not await self._end_processes(folder):  # its devices are not free until they are gone
            log.warning("run %s has processes that do not die", run.id)
        if self._store.wish(run.id) == "cancelled" and end.state != "succeeded":
            end = Ended("cancelled")
        self._store.end_attempt(run.id, attempt, end)
        log.info("run %s, attempt %d: %s", run.id, attempt, end.state)
        del self._watches[run.id]
        self.schedule()

    async def _launch(self, run: Run, folder: RunFolder, attempt: int) -> subprocess.Popen[bytes] | None:
        ray = await asyncio.to_thread(self._cluster.ensure)
        if self._store.wish(run.id):
            return None
        # The driver and its reward processes hold no GPU, so they see none.
        environment = {"CUDA_VISIBLE_DEVICES": ""} | Environment.read(folder.environment).whole()
        environment |= ray | {ATTEMPT_TAG: str(folder.root), "SPT_NOENV": "1"}
        folder.attempt(attempt).mkdir(parents=True)
        # Locked here and handed over, so that the driver counts as alive from its first instant.
        lock = locks.try_lock(folder.lock)
        if lock is None:
            raise RlctlError(
                str(folder.root), "another driver is using this folder", "End it, then `rlctl resume`."
            )
        try:
            with folder.output(attempt, "driver").open("ab") as output:
                return subprocess.Popen(
                    python("rlctl.engine.driver", str(folder.root), str(attempt), str(lock)),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder.root,
                    env=environment,
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)

    async def _follow(self, run: Run, folder: RunFolder, attempt: int) -> None:
        """Until the driver is gone, and all of its journal is taken in."""
        while True:
            alive = locks.is_locked(folder.lock)
            entries = journal.read(folder.journal(attempt), self._store.journal_offset(run.id, attempt))
            taken = self._store.take_in(run.id, attempt, islice(entries, _ENTRIES_AT_ONCE))
            if not alive and not taken:
                return
            wish = self._store.wish(run.id) if alive else None
            # Before it runs, an attempt has nothing that a pause would need to save.
            if wish == "cancelled" or (wish == "paused" and self._queries.run(run.id).state == "starting"):
                await self._end_processes(folder)
            elif wish == "paused":
                folder.pause_request(attempt).touch()
            await asyncio.sleep(0 if taken else _POLL_SECONDS)

    def _explain_silence(self, run: Run, folder: RunFolder, attempt: int, status: int | None) -> Ended:
        if wish := self._store.wish(run.id):
            return Ended(wish)
        how = "was lost while no daemon watched it" if status is None else f"exited with status {status}"
        if status is not None and status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if not self._cluster.is_running():
            how += ", and Ray is gone"
        output = folder.output(attempt, "driver")
        tail = ""
        if output.exists():
            with output.open("rb") as file:
                file.seek(max(0, output.stat().st_size - 4000))
                tail = Environment.read(folder.environment).redact(file.read().decode(errors="replace"))
        return Ended("failed", str(RlctlError("driver", f"it {how}", _RESUME)), tail.strip())

    async def _end_processes(self, folder: RunFolder) -> bool:
        return await asyncio.to_thread(processes.end_tagged, ATTEMPT_TAG, str(folder.root))
