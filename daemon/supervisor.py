"""Starting drivers, taking in their journals, and clearing up after them."""

import asyncio
import contextlib
import logging
import os
import signal
import sqlite3
import subprocess
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TypeVar

from rlctl import journal, locks, processes
from rlctl.daemon.cluster import Cluster
from rlctl.daemon.queries import Queries
from rlctl.daemon.scheduler import schedule
from rlctl.daemon.store import Store
from rlctl.environment import Environment, python
from rlctl.errors import BadInput, RlctlError, describe
from rlctl.events import ACTIVE, Ended
from rlctl.machine import Slots
from rlctl.paths import RunFolder
from rlctl.processes import ATTEMPT_TAG
from rlctl.protocol import Run

log = logging.getLogger(__name__)

T = TypeVar("T")
_POLL_SECONDS = 0.05
_ENTRIES_AT_ONCE = 200  # requests are answered in between
_RESUME = "`rlctl resume` goes on from the last checkpoint."


class Supervisor:
    def __init__(self, store: Store, queries: Queries, cluster: Cluster, *, draining: bool) -> None:
        self._store, self._queries, self._cluster = store, queries, cluster
        self.capacity = cluster.capacity
        self._draining = draining
        self._out_of_patience = False
        self._watches: dict[str, asyncio.Task[None]] = {}

    def free(self) -> Slots:
        free = self.capacity
        for run in self._queries.runs_in("starting", "running"):
            free -= run.demand
        return free

    def adopt(self) -> None:
        """Take over the attempts of an earlier daemon, whether their drivers still live or not."""
        for run in self._queries.runs_in("starting", "running"):
            attempt = self._store.last_attempt(run.id)
            # With no folder, the attempt was still waiting for Ray.
            launch = run.state == "starting" and not RunFolder(Path(run.dir)).attempt(attempt).exists()
            self._watch(run, attempt, launch=launch)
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
            raise BadInput(
                run.id, f"the run has already ended: {run.state}", "`rlctl ls` shows which runs are active."
            )
        self.schedule()

    async def pause_all(self, grace_seconds: float) -> None:
        """Start nothing more. A run that does not reach a checkpoint in time keeps its last one."""
        self._draining = True
        for run in self._queries.runs_in(*ACTIVE):
            self.steer(run, "pause")
        if self._watches:
            await asyncio.wait(self._watches.values(), timeout=grace_seconds)
        self._out_of_patience = True
        if self._watches:
            await asyncio.wait(self._watches.values())

    def _watch(self, run: Run, attempt: int, *, launch: bool) -> None:
        self._watches[run.id] = asyncio.create_task(self._supervise(run, attempt, launch=launch))

    async def _supervise(self, run: Run, attempt: int, *, launch: bool) -> None:
        folder = RunFolder(Path(run.dir))
        try:
            driver = await self._launch(run, folder, attempt) if launch else None
            killed = await self._follow(run, folder, attempt)
            await self._end_processes(folder)  # the driver too, if it only seems gone since its folder is
            status = await asyncio.to_thread(driver.wait) if driver else None
            end, wish = self._store.last_word(run.id, attempt), self._store.wish(run.id)
            # A driver that is being killed may still report its workers' deaths as a failure.
            if wish and (end is None or ((killed or wish == "cancelled") and end.state != "succeeded")):
                end = Ended(wish)
            end = end or self._explain_silence(folder, attempt, status)
        except Exception as error:
            log.exception("run %s", run.id)
            end = Ended("failed", str(error) if isinstance(error, RlctlError) else describe(error))
        while not await self._end_processes(folder):  # its devices are not free until they are gone
            log.warning("run %s has processes that do not die", run.id)
        with contextlib.suppress(OSError):
            await asyncio.to_thread(_scrub_output, folder, attempt)
        await _persistently(lambda: self._store.end_attempt(run.id, attempt, end))
        log.info("run %s, attempt %d: %s", run.id, attempt, end.state)
        del self._watches[run.id]
        await _persistently(self.schedule)

    async def _launch(self, run: Run, folder: RunFolder, attempt: int) -> subprocess.Popen[bytes] | None:
        ray = await asyncio.to_thread(self._cluster.ensure)
        if self._store.wish(run.id):
            return None
        environment = Environment.read(folder.environment)
        # The driver and its reward processes hold no GPU, so they see none.
        variables = {"CUDA_VISIBLE_DEVICES": ""} | environment.whole()
        variables |= ray | {ATTEMPT_TAG: str(folder.root), "SPT_NOENV": "1"}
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
                    python(
                        "rlctl.engine.driver",
                        str(folder.root),
                        str(attempt),
                        str(lock),
                        interpreter=environment.interpreter,
                    ),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder.root,
                    env=variables,
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)

    async def _follow(self, run: Run, folder: RunFolder, attempt: int) -> bool:
        """Until the driver is gone and its journal is taken in. Returns whether it was killed here."""

        def take_in() -> int:
            entries = journal.read(folder.journal(attempt), self._store.journal_offset(run.id, attempt))
            return self._store.take_in(run.id, attempt, islice(entries, _ENTRIES_AT_ONCE))

        killed = False
        while True:
            alive, taken = locks.is_locked(folder.lock), await _persistently(take_in)
            if not alive and not taken:
                return killed
            if alive and (wish := self._store.wish(run.id)):
                # Before it runs, an attempt has nothing that a pause would need to save.
                if (
                    wish == "paused"
                    and not self._out_of_patience
                    and self._queries.run(run.id).state == "running"
                ):
                    folder.pause_request(attempt).touch()
                else:
                    killed = True
                    await self._end_processes(folder)
            await asyncio.sleep(0 if taken else _POLL_SECONDS)

    def _explain_silence(self, folder: RunFolder, attempt: int, status: int | None) -> Ended:
        if not folder.lock.exists():
            return Ended("failed", f"{folder.root}: the run's folder was deleted")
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


async def _persistently(write: Callable[[], T]) -> T:
    """A database that is locked, or on a full disk, is no reason to end a run: the journal can wait."""
    while True:
        try:
            return write()
        except sqlite3.OperationalError as error:
            log.warning("the database cannot be written (%s); trying again", error)
            await asyncio.sleep(2)


def _scrub_output(folder: RunFolder, attempt: int) -> None:
    """Processes print straight to files, secrets and all. Once they are gone, those are taken out."""
    environment = Environment.read(folder.environment)
    for path in folder.attempt(attempt).glob("*.out") if environment.secrets else ():
        clean = path.with_suffix(".clean")
        with path.open(errors="replace") as source, clean.open("w") as target:
            while lines := source.readlines(2**20):
                target.write(environment.redact("".join(lines)))
        clean.replace(path)
