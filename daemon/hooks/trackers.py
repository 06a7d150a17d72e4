"""Runs a process of `rlctl.trackers` for each tracker that is behind its run.

Nothing waits for a tracker. A failure becomes a warning in the run's log, and the process is restarted.
"""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

from rlctl.daemon.files import folders
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.writer import Store, with_retries
from rlctl.errors import describe
from rlctl.rpc.reports import Run
from rlctl.run.events import Log
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system import processes
from rlctl.system.environment import Environment, python
from rlctl.system.paths import Home
from rlctl.text.display import duration, truncate_at_word

TAG = "RLCTL_TRACKER"
SPARE_SECONDS = 60.0
"""How much longer than `tracking.timeout_seconds` a process may be silent: it has libraries to import."""
MAX_BACKOFF_SECONDS = 900.0
GIVE_UP_SECONDS = 86400.0
"""How long after the end of its run a failing tracker is still retried."""
_SHUTDOWN_SECONDS = 15.0
_MAX_BACKFILLS = 4  # concurrent processes for runs that have ended: a whole sweep may wait for one server


class TrackerSupervisor:
    def __init__(self, store: Store, queries: Queries, home: Home) -> None:
        self._store = store
        self._queries = queries
        self._home = home
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._backing_off: set[tuple[str, str]] = set()
        self._backfill_slots = asyncio.Semaphore(_MAX_BACKFILLS)

    async def supervise(self) -> None:
        """Start the trackers that are behind. Cancelling this ends them, and the next daemon resumes them."""
        async with asyncio.TaskGroup() as group:
            while True:
                for key in await with_retries(self._lagging):
                    if key not in self._tasks or self._tasks[key].done():
                        self._tasks[key] = group.create_task(self._retry_until_synced(*key))
                self._tasks = {key: task for key, task in self._tasks.items() if not task.done()}
                await asyncio.sleep(0.5)

    async def wait_until_synced(self, grace_seconds: float) -> None:
        """At shutdown, give the trackers that are not backing off a moment to send the last steps."""
        deadline = time.monotonic() + min(grace_seconds, _SHUTDOWN_SECONDS)
        while set(self._lagging()) - self._backing_off and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    async def stop_trackers(self, run: str) -> None:
        if tasks := [task for (id, _), task in self._tasks.items() if id == run]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _lagging(self) -> list[tuple[str, str]]:
        return self._store.db.execute("select run, name from trackers where behind").fetchall()

    async def _retry_until_synced(self, id: str, name: str) -> None:
        backoff = 1.0
        last_failure = ""
        while self._queries.exists(id):
            run = self._queries.run(id)
            started = time.monotonic()
            try:
                async with contextlib.nullcontext() if run.active else self._backfill_slots:
                    seq = await self._run_process(run, name)
            except (_TrackerFailed, folders.FolderHangs) as error:
                failure = str(error)
            except Exception as error:  # one run's damaged folder must not end the daemon
                failure = describe(error)
            else:
                await self._mark_synced(id, name, seq)
                return
            if self._ended_long_ago(id):
                await self._warn(id, f"tracking: {name} failed ({failure}); given up")
                await self._mark_synced(id, name, self._queries.newest_seq())
                return
            if time.monotonic() - started > MAX_BACKOFF_SECONDS:  # the tracker had been working
                backoff = 1.0
                last_failure = ""
            if failure != last_failure:
                await self._warn(id, f"tracking: {name} failed ({failure}); it will be tried again")
            self._backing_off.add((id, name))
            try:
                await asyncio.sleep(backoff)
            finally:
                self._backing_off.remove((id, name))
            backoff = min(4 * backoff, MAX_BACKOFF_SECONDS)
            last_failure = failure

    async def _run_process(self, run: Run, name: str) -> int:
        """Run a tracker to its end, and return the sequence number of the newest event that it saw."""
        folder = RunFolder(Path(run.dir))
        tag = f"{name} {run.dir}"
        seq = 0
        environment = await folders.call(folder.root, lambda: Environment.read(folder.environment))
        plan = await folders.call(folder.root, lambda: Plan.read(folder.plan))
        timeout = plan.recipe.tracking.timeout_seconds + SPARE_SECONDS
        command = python("rlctl.trackers", name, run.id, interpreter=environment.interpreter)
        await folders.in_thread(lambda: processes.end_tagged(TAG, tag))  # left by a daemon that was killed
        with tempfile.TemporaryFile() as output:
            try:
                child = await asyncio.create_subprocess_exec(
                    *folders.command_in(folder.root, command),
                    stdin=asyncio.subprocess.PIPE,  # the tracker exits when this pipe closes
                    stdout=asyncio.subprocess.PIPE,
                    stderr=output,
                    env=environment.with_secrets() | {"RLCTL_HOME": str(self._home.root), TAG: tag},
                    start_new_session=True,
                )
                assert child.stdout
                async with asyncio.timeout(timeout) as limit:
                    async for line in child.stdout:
                        seq = int(line) if line.strip().isdigit() else seq
                        limit.reschedule(asyncio.get_running_loop().time() + timeout)
                    status = await child.wait()
            except TimeoutError:
                raise _TrackerFailed(f"it hung for {duration(timeout)}") from None
            finally:
                await folders.in_thread(lambda: processes.end_tagged(TAG, tag))
            if status < 0:
                raise _TrackerFailed(f"it was killed by signal {-status}")
            if status:
                output.seek(max(0, output.seek(0, 2) - 2**16))
                printed = environment.redact(output.read().decode(errors="replace"))
                last_line = printed.strip().rpartition("\n")[2]
                raise _TrackerFailed(truncate_at_word(last_line, 300) or f"status {status}")
        return seq

    def _ended_long_ago(self, id: str) -> bool:
        query = "select count(*) from runs where id = ? and state != 'running' and changed_at < ?"
        return bool(self._store.scalar(query, id, time.time() - GIVE_UP_SECONDS))

    async def _mark_synced(self, id: str, name: str, seq: int) -> None:
        """Mark a tracker as up to date, unless the run has started again since event `seq`."""
        again = "exists (select 1 from events where run = :run and kind = 'started' and seq > :seq)"
        query = f"update trackers set behind = {again} where run = :run and name = :name"
        await with_retries(lambda: self._store.db.execute(query, {"run": id, "name": name, "seq": seq}))

    async def _warn(self, id: str, text: str) -> None:
        await with_retries(lambda: self._store.add_event(id, Log("daemon", "warning", text)))


class _TrackerFailed(Exception):
    """A tracker's process hung, was killed, or exited with an error."""
