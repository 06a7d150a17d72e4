"""Carries out the scheduler's decisions, and supervises each attempt until its run has a new state."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import sqlite3
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from rlctl.daemon.files import folders
from rlctl.daemon.scheduling.attempt import Attempt
from rlctl.daemon.scheduling.nodes import Nodes
from rlctl.daemon.scheduling.recovery import next_transition
from rlctl.daemon.scheduling.scheduler import Job, schedule
from rlctl.daemon.store.access import Access
from rlctl.daemon.store.journals import JournalReader, backlog_message
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.reserve import DatabaseFull
from rlctl.daemon.store.transitions import RequestedAction
from rlctl.daemon.store.writer import Store, with_retries
from rlctl.errors import RlctlError, describe
from rlctl.rpc.reports import Run
from rlctl.run import edits
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.events import ACTIVE, Ended, Log
from rlctl.run.folder import RunFolder
from rlctl.system.files import is_disk_full, is_storage_lost
from rlctl.text.display import one_line

log = logging.getLogger(__name__)

_MAX_INTERVAL_SECONDS = 60.0  # between two scheduling passes, since a node's faults expire with time
_RETRY_SECONDS = 1.0  # while a disk is full, or a folder does not answer
_KILL_WAIT_SECONDS = 90.0  # for killed processes, which a hanging mount can keep alive


class Supervisor:
    def __init__(
        self, store: Store, queries: Queries, nodes: Nodes, access: Access, *, draining: bool
    ) -> None:
        self._store = store
        self._queries = queries
        self._nodes = nodes
        self._access = access
        self._draining = draining
        self.attempts: dict[str, Attempt] = {}
        """The attempts that hold devices, by run id."""
        self.occupied: dict[str, str] = {}
        """The runs that must not start, since a change to them is being checked, and what that change is."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_pass = 0.0
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock(self, run: str) -> asyncio.Lock:
        """Return the lock for code that reads a run's folder, and then changes the run by what it has
        read."""
        return self._locks.setdefault(run, asyncio.Lock())

    def adopt(self) -> None:
        """Take over the attempts of an earlier daemon, whether their drivers still live or not."""
        for run in self._queries.runs_in("starting", "running"):
            self._start_supervising(run, self._store.last_attempt(run.id))
        self.schedule()

    async def schedule_periodically(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            if time.time() >= self._next_pass:
                self.schedule()

    def schedule(self) -> None:
        self._next_pass = time.time() + _MAX_INTERVAL_SECONDS
        try:
            if not self._draining:
                self._schedule()
        except (sqlite3.OperationalError, DatabaseFull) as error:
            log.warning("the database cannot be written (%s); trying again", error)
            self._next_pass = time.time() + 2

    def _schedule(self) -> None:
        held_for_parents = self._hold_for_parents()
        runs = {run.id: run for run in self._queries.runs_in(*ACTIVE)}
        reasons = self._hold_for_storage(runs.values()) | held_for_parents
        jobs = [
            self._job(runs[id], not_before, requested_state)
            for id, not_before, requested_state in self._queries.queue_entries()
            if id not in reasons and id not in self.occupied
        ]
        if self._nodes.cluster.nodes is None:
            reasons |= {job.id: "waiting for Ray" for job in jobs if not job.nodes}
        else:
            nodes = {node.name: node for node in self._nodes.cluster.nodes}
            decision = schedule(jobs, self._nodes.machines(), self._access.device_caps())
            for id, names in decision.start.items():
                begin = partial(self._store.begin_attempt, id, [nodes[name] for name in names])
                self._start_supervising(runs[id], self._store.write(begin))
            for id, reason in decision.preempt.items():
                self._store.write(partial(self._store.request_action, id, RequestedAction("queued", reason)))
            reasons |= decision.waiting
        for job in jobs:
            if job.backing_off:  # its reason must still name the fault that will be retried
                reasons.pop(job.id, None)
        changed = {id: reason for id, reason in reasons.items() if reason != runs[id].reason}
        # Only a new kind of reason, which shows in the first words, gets an event.
        announced = [id for id in changed if runs[id].reason[:12] != changed[id][:12]]
        self._store.write(lambda: self._store.set_reasons(changed, announced))

    def _job(self, run: Run, not_before: float, requested_state: str | None) -> Job:
        """Describe a run to the scheduler. The end of its backoff triggers another scheduling pass."""
        backing_off = not_before > time.time()
        if backing_off:
            self._next_pass = min(self._next_pass, not_before)
        nodes = self._nodes.names(self.attempts[run.id].nodes) if run.id in self.attempts else []
        leaving = bool(requested_state)
        return Job(run.id, run.demand, run.priority, run.queued_at, run.owner, nodes, leaving, backing_off)

    def _hold_for_storage(self, runs: Iterable[Run]) -> dict[str, str]:
        """Return the queued runs that wait for a full disk or a hanging folder. Waiting costs no retry."""
        queued = [run for run in runs if run.state == "queued"]
        if self._store.has_space():
            hanging = folders.hanging()
            held = {run.id: f"held until {run.dir} answers" for run in queued if run.dir in hanging}
        else:
            reason = f"the disk of {self._store.reserve.database} is full: use `rlctl prune` or `rlctl rm`"
            held = {run.id: reason for run in queued}
        if held:
            self._next_pass = time.time() + _RETRY_SECONDS
        return held

    def _hold_for_parents(self) -> dict[str, str]:
        """Release the queued runs whose parents have succeeded, and return why each other child waits."""
        held: dict[str, str] = {}
        dependencies = self._queries.dependencies()
        for child, parent in dependencies:
            title = f"{parent.name} ({parent.id})"
            if parent.state in ("failed", "cancelled"):
                outcome = "failed" if parent.state == "failed" else "was cancelled"
                why = f": {one_line(parent.reason, 200)}" if parent.reason else ""
                held[child] = f"held, since {title} {outcome}{why}"
            elif parent.state == "paused":
                held.setdefault(child, f"waiting for {title} to succeed, which is paused")
            elif parent.state != "succeeded":
                held.setdefault(child, f"waiting for {title} to succeed")
            elif self._store.backlog(parent.id):  # the parent's best step is not known yet
                held.setdefault(child, f"waiting for all steps of {title} to be recorded")
        for child in {child for child, _ in dependencies} - set(held):
            self._store.write(partial(self._store.release_dependencies, child))
        return held

    def halt(self, run: Run, action: RequestedAction) -> None:
        """Pause or cancel a run."""
        if run.id in self.attempts:
            self._store.request_action(run.id, action)
        elif run.state != action.state:
            self._store.set_state(run.id, action.state)

    async def pause_all(self, grace_seconds: float) -> None:
        """Pause every run, and start no more. A run that does not save in time keeps its last checkpoint."""
        self._draining = True

        def halt_all() -> None:
            for run in self._queries.runs_in(*ACTIVE):
                self.halt(run, RequestedAction("paused"))

        await with_retries(lambda: self._store.write(halt_all))
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        for attempt in self.attempts.values():
            attempt.grace_expired = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_KILL_WAIT_SECONDS)

    def _start_supervising(self, run: Run, number: int) -> None:
        self.attempts[run.id] = attempt = Attempt(self._store, self._nodes.cluster, run, number)
        task = asyncio.create_task(self._supervise(run, attempt))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _supervise(self, run: Run, attempt: Attempt) -> None:
        try:
            end = await attempt.run()
        except Exception as error:
            log.exception("run %s", run.id)
            end = _ending_for(error)
        while not await attempt.end_processes():  # its devices are not free until they are gone
            log.warning("run %s has processes that do not die", run.id)
        # Whatever state its folder is in, the attempt must come to an end.
        backlog = ""
        for clean_up in (attempt.journals.ingest_remaining, attempt.journals.clean_up):
            try:
                await clean_up(attempt.number)
            except Exception as error:
                backlog = backlog or backlog_message(error)
        async with self.lock(run.id):
            folder = attempt.folder
            step = self._queries.run(run.id).step
            checkpoints = None
            lengthened = False
            with contextlib.suppress(folders.FolderHangs, OSError):
                await attempt.read_recovery(folders.TIMEOUT_SECONDS)
                lengthened = await folders.call(folder.root, lambda: _was_lengthened(folder, step))
                checkpoints = await folders.call(folder.root, CheckpointFolder(folder.checkpoints).steps)

            def record() -> None:
                if checkpoints is not None:
                    self._store.update(run.id, checkpoints=json.dumps(checkpoints))
                self._store.set_backlog(run.id, backlog)
                self._apply_transition(run.id, attempt, end, lengthened=lengthened)

            await with_retries(lambda: self._store.write(record))
        log.info("run %s, attempt %d: %s", run.id, attempt.number, end.cause or end.state)
        del self.attempts[run.id]
        self.schedule()

    def _apply_transition(self, id: str, attempt: Attempt, end: Ended, *, lengthened: bool) -> None:
        store = self._store
        action = store.requested_action(id)
        transition = next_transition(end, action, store.column(id, "failures"), attempt.recovery)
        if end.state == "succeeded" and lengthened:
            transition = dataclasses.replace(transition, state=action.state if action else "queued")
        # A fault that the driver reported is in the run's log already.
        if end.state == "queued" and end != store.reported_ending(id, attempt.number):
            store.add_event(id, Log("daemon", "error", f"{end.reason}\n{end.traceback}".strip()))
        if transition.state == "succeeded":
            store.update(id, steps=store.column(id, "step"))
        store.end_attempt(id, attempt.number, transition, attempt.last_alive)

    async def clear_backlogs(self) -> None:
        """Finish ingesting the attempts that ended while the disk was full or their folder was hanging."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            for run in await with_retries(self._queries.with_backlog):
                if self._is_inactive(run.id):
                    await self._clear_backlog(run)

    def _is_inactive(self, id: str) -> bool:
        return self._queries.exists(id) and not self._queries.run(id).active

    async def _clear_backlog(self, run: Run) -> None:
        journals = JournalReader(self._store, run.id, RunFolder(Path(run.dir)))
        try:
            await journals.ingest_remaining(self._store.last_attempt(run.id))  # slow, so outside the lock
            async with self.lock(run.id):  # the run must not be resumed while its last attempt is cleaned up
                if self._is_inactive(run.id):
                    await journals.clear_backlog(self._store.last_attempt(run.id))
        except Exception as error:  # a damaged folder has no backlog that could still be cleared
            if self._is_inactive(run.id):
                journals.report_delay(error)
        else:
            self.schedule()


def _ending_for(error: Exception) -> Ended:
    reason = str(error) if isinstance(error, RlctlError) else describe(error)
    if isinstance(error, DatabaseFull):
        return Ended("paused", f"no space left for {error.place}", cause="disk_full")
    if is_disk_full(error):
        return Ended("paused", reason, cause="disk_full")
    if isinstance(error, folders.FolderHangs):
        return Ended("queued", f"{error.place}: {error.cause}", cause="lost_storage")
    if is_storage_lost(error):
        return Ended("queued", reason, cause="lost_storage")
    return Ended("failed", reason, cause="error")


def _was_lengthened(folder: RunFolder, step: int) -> bool:
    """Return whether `train.steps` was raised as the run was ending, too late for its driver to see."""
    try:
        requested = edits.RequestedEdits.read(folder.requested_edits)
        pending = edits.AppliedEdits.read(folder.applied_edits).pending(requested)
    except Exception:
        return False
    due = [edit.values for edit in pending if edit.step <= step + 1]
    lengths = [values["train.steps"] for values in due if "train.steps" in values]
    return bool(lengths) and lengths[-1] > step
