"""Carrying out the scheduler's decisions, and seeing every attempt through to what follows it."""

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
from rlctl.daemon.store.journals import Journals, backlog_for
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.reserve import DatabaseFull
from rlctl.daemon.store.transitions import RequestedAction, Transition
from rlctl.daemon.store.writer import Store, persistently
from rlctl.errors import RlctlError, describe
from rlctl.rpc.reports import Run
from rlctl.run import edits
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.events import ACTIVE, Ended, Log
from rlctl.run.folder import RunFolder
from rlctl.system.files import is_disk_full, is_storage_lost
from rlctl.text.display import one_line

log = logging.getLogger(__name__)

_LONGEST_REST = 60.0  # between two looks at the queue; a node's faults are forgotten with time
_RETRY_SECONDS = 1.0  # while a disk is full, or a folder does not answer
_LAST_WAIT_SECONDS = 90.0  # for killed processes, which a hanging mount can keep alive


class Supervisor:
    def __init__(
        self, store: Store, queries: Queries, nodes: Nodes, access: Access, *, draining: bool
    ) -> None:
        self._store, self._queries, self._nodes, self._access = store, queries, nodes, access
        self._draining = draining
        self.attempts: dict[str, Attempt] = {}
        """By run, those that hold devices."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_look = 0.0
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock(self, run: str) -> asyncio.Lock:
        """Held by whatever reads a run's folder, and then changes the run by what it has read."""
        return self._locks.setdefault(run, asyncio.Lock())

    def adopt(self) -> None:
        """Take over the attempts of an earlier daemon, whether their drivers still live or not."""
        for run in self._queries.runs_in("starting", "running"):
            self._watch(run, self._store.last_attempt(run.id))
        self.schedule()

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            if time.time() >= self._next_look:
                self.schedule()

    def schedule(self) -> None:
        self._next_look = time.time() + _LONGEST_REST
        try:
            if not self._draining:
                self._schedule()
        except (sqlite3.OperationalError, DatabaseFull) as error:
            log.warning("the database cannot be written (%s); trying again", error)
            self._next_look = time.time() + 2

    def _schedule(self) -> None:
        reasons, now = self._hold_children(), time.time()
        runs = {run.id: run for run in self._queries.runs_in(*ACTIVE)}
        reasons = self._hold_for_storage(runs.values()) | reasons
        jobs, resting = [], set()
        for id, queued_at, not_before, wish in self._queries.standing():
            if id in reasons:
                continue
            if not_before > now:
                resting.add(id)
                self._next_look = min(self._next_look, not_before)
            run = runs[id]
            placed = self._nodes.names(self.attempts[id].nodes) if id in self.attempts else []
            jobs.append(
                Job(id, run.demand, run.priority, queued_at, run.owner, placed, bool(wish), id in resting)
            )
        if (present := self._nodes.cluster.nodes) is None:
            reasons |= {job.id: "waiting for Ray" for job in jobs if not job.nodes}
        else:
            decision = schedule(jobs, self._nodes.machines(), self._access.caps())
            by_name = {node.name: node for node in present}
            for id, names in decision.start.items():
                begin = partial(self._store.begin_attempt, id, [by_name[name] for name in names])
                self._watch(runs[id], self._store.write(begin))
            for id, reason in decision.preempt.items():
                self._store.write(partial(self._store.set_wish, id, RequestedAction("queued", reason)))
            reasons |= decision.waiting
        # One that backs off goes on saying what it will try again.
        changed = {
            id: reason for id, reason in reasons.items() if reason != runs[id].reason and id not in resting
        }
        announced = [id for id in changed if runs[id].reason[:12] != changed[id][:12]]
        self._store.write(lambda: self._store.set_reasons(changed, announced))

    def _hold_for_storage(self, runs: Iterable[Run]) -> dict[str, str]:
        """Why each queued run that could not be recorded, or not be read, waits. It uses up no retries."""
        queued = [run for run in runs if run.state == "queued"]
        if self._store.has_room():
            hanging = folders.hanging()
            held = {run.id: f"held until {run.dir} answers" for run in queued if run.dir in hanging}
        else:
            reason = f"no room on the disk of {self._store.reserve.database}: use `rlctl prune` or `rlctl rm`"
            held = {run.id: reason for run in queued}
        if held:
            self._next_look = time.time() + _RETRY_SECONDS
        return held

    def _hold_children(self) -> dict[str, str]:
        """Why each queued run with a parent still waits. Those that need not are released."""
        held: dict[str, str] = {}
        children = self._queries.parents()
        for child, parent in children:
            title = f"{parent.name} ({parent.id})"
            if parent.state in ("failed", "cancelled"):
                why = f": {one_line(parent.reason, 200)}" if parent.reason else ""
                held[child] = (
                    f"held, since {title} {'failed' if parent.state == 'failed' else 'was cancelled'}{why}"
                )
            elif parent.state != "succeeded":
                held.setdefault(
                    child,
                    f"waiting for {title} to succeed" + ", which is paused" * (parent.state == "paused"),
                )
            elif self._store.backlog(parent.id):  # its best step is not known yet
                held.setdefault(child, f"waiting for all steps of {title} to be recorded")
        for child in {child for child, _ in children} - set(held):
            self._store.write(partial(self._store.release, child))
        return held

    def halt(self, run: Run, wish: RequestedAction) -> None:
        """Pause or cancel a run."""
        if run.id in self.attempts:
            self._store.set_wish(run.id, wish)
        elif run.state != wish.state:
            self._store.set_state(run.id, wish.state)

    async def pause_all(self, grace_seconds: float) -> None:
        """Start nothing more. A run that does not reach a checkpoint in time keeps its last one."""
        self._draining = True

        def halt_all() -> None:
            for run in self._queries.runs_in(*ACTIVE):
                self.halt(run, RequestedAction("paused"))

        await persistently(lambda: self._store.write(halt_all))
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        for attempt in self.attempts.values():
            attempt.out_of_patience = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_LAST_WAIT_SECONDS)

    def _watch(self, run: Run, number: int) -> None:
        self.attempts[run.id] = attempt = Attempt(self._store, self._nodes.cluster, run, number)
        self._tasks.add(task := asyncio.create_task(self._supervise(run, attempt)))
        task.add_done_callback(self._tasks.discard)

    async def _supervise(self, run: Run, attempt: Attempt) -> None:
        try:
            end = await attempt.run()
        except Exception as error:
            log.exception("run %s", run.id)
            end = _ending(error)
        while not await attempt.end_processes():  # its devices are not free until they are gone
            log.warning("run %s has processes that do not die", run.id)
        # Whatever state its folder is in, the attempt must come to an end.
        backlog = ""
        for chore in (attempt.journals.finish, attempt.journals.tidy):
            try:
                await chore(attempt.number)
            except Exception as error:
                backlog = backlog or backlog_for(error)
        async with self.lock(run.id):
            folder, step = attempt.folder, self._queries.run(run.id).step
            checkpoints, lengthened = None, False
            with contextlib.suppress(folders.FolderHangs, OSError):
                await attempt.read_recovery(folders.TIMEOUT_SECONDS)
                lengthened = await folders.call(folder.root, lambda: _was_lengthened(folder, step))
                checkpoints = await folders.call(folder.root, CheckpointFolder(folder.checkpoints).steps)

            def record() -> None:
                if checkpoints is not None:
                    self._store.update(run.id, checkpoints=json.dumps(checkpoints))
                self._store.set_backlog(run.id, backlog)
                self._conclude(run.id, attempt, end, lengthened=lengthened)

            await persistently(lambda: self._store.write(record))
        log.info("run %s, attempt %d: %s", run.id, attempt.number, end.cause or end.state)
        del self.attempts[run.id]
        self.schedule()

    def _conclude(self, id: str, attempt: Attempt, end: Ended, *, lengthened: bool) -> None:
        store = self._store
        wish, run = store.wish(id), self._queries.run(id)
        following: Transition = next_transition(
            end, wish, store.one("select failures from runs where id = ?", id), attempt.recovery
        )
        if end.state == "succeeded" and lengthened:
            following = dataclasses.replace(following, state=wish.state if wish else "queued")
        untold = end != store.last_word(id, attempt.number)  # by any driver
        if end.state == "queued" and untold:
            store.add_event(id, Log("daemon", "error", f"{end.reason}\n{end.traceback}".strip()))
        if following.state == "succeeded":
            store.update(id, steps=run.step)
        store.end_attempt(id, attempt.number, following, attempt.last_alive)

    async def clear_backlogs(self) -> None:
        """Record the rest of the attempts that ended while the disk was full, or their folder was away."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            for run in await persistently(self._queries.with_backlog):
                if self._is_inactive(run.id):
                    await self._clear_backlog(run)

    def _is_inactive(self, id: str) -> bool:
        return self._queries.exists(id) and not self._queries.run(id).active

    async def _clear_backlog(self, run: Run) -> None:
        journals = Journals(self._store, run.id, RunFolder(Path(run.dir)))
        try:
            await journals.finish(self._store.last_attempt(run.id))  # this may take long, so it holds no lock
            async with self.lock(run.id):  # the run must not be resumed while its last attempt is tidied up
                if self._is_inactive(run.id):
                    await journals.clear_backlog(self._store.last_attempt(run.id))
        except Exception as error:  # a damaged folder has no backlog that could still be cleared
            if self._is_inactive(run.id):
                journals.note_delay(error)
        else:
            self.schedule()


def _ending(error: Exception) -> Ended:
    reason = str(error) if isinstance(error, RlctlError) else describe(error)
    if isinstance(error, DatabaseFull):
        return Ended("paused", f"no room for {error.place}", cause="disk_full")
    if is_disk_full(error):
        return Ended("paused", reason, cause="disk_full")
    if isinstance(error, folders.FolderHangs):
        return Ended("queued", f"{error.place}: {error.cause}", cause="lost_storage")
    if is_storage_lost(error):
        return Ended("queued", reason, cause="lost_storage")
    return Ended("failed", reason, cause="error")


def _was_lengthened(folder: RunFolder, step: int) -> bool:
    """As it was ending, too late for its driver to see."""
    try:
        pending = edits.AppliedEdits.read(folder.applied_edits).pending(
            edits.RequestedEdits.read(folder.requested_edits)
        )
    except Exception:
        return False
    due = [edit.values for edit in pending if edit.step <= step + 1]
    lengths = [values["train.steps"] for values in due if "train.steps" in values]
    return bool(lengths) and lengths[-1] > step
