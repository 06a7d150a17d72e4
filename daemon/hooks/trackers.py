"""Keeping a process of `rlctl.trackers` going for each tracker that is behind its run.

Nothing waits for one: whatever goes wrong with it is a warning in the run's log, and it is started again.
"""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

from rlctl.daemon.files import folders
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.writer import Store, persistently
from rlctl.errors import describe
from rlctl.rpc.reports import Run
from rlctl.run.events import Log
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system import processes
from rlctl.system.environment import Environment, python
from rlctl.system.paths import Home
from rlctl.text.display import duration, whole_words

TAG = "RLCTL_TRACKER"
SPARE_SECONDS = 60.0
"""How much longer than `tracking.timeout_seconds` a process may be silent: it has libraries to import."""
LONGEST_REST = 900.0
GIVE_UP_SECONDS = 86400.0
"""After the run has ended."""
_LAST_CALL_SECONDS = 15.0
_LATECOMERS = 4  # processes at once for runs that have ended: a whole sweep may wait for one server


class Tracking:
    def __init__(self, store: Store, queries: Queries, home: Home) -> None:
        self._store, self._queries, self._home = store, queries, home
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._resting: set[tuple[str, str]] = set()
        self._turns = asyncio.Semaphore(_LATECOMERS)

    async def keep_up(self) -> None:
        """When this is cancelled, the processes end. Those of the next daemon go on from there."""
        async with asyncio.TaskGroup() as group:
            while True:
                for key in await persistently(self._behind):
                    if key not in self._tasks or self._tasks[key].done():
                        self._tasks[key] = group.create_task(self._see_through(*key))
                self._tasks = {key: task for key, task in self._tasks.items() if not task.done()}
                await asyncio.sleep(0.5)

    async def let_finish(self, grace_seconds: float) -> None:
        """Once no run is active, give the trackers that are not down a moment for the last steps."""
        deadline = time.monotonic() + min(grace_seconds, _LAST_CALL_SECONDS)
        while set(self._behind()) - self._resting and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    async def end(self, run: str) -> None:
        if tasks := [task for (id, _), task in self._tasks.items() if id == run]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _behind(self) -> list[tuple[str, str]]:
        return self._store.db.execute("select run, name from trackers where behind").fetchall()

    async def _see_through(self, id: str, name: str) -> None:
        rest, told = 1.0, ""
        while self._queries.exists(id):
            run, began = self._queries.run(id), time.monotonic()
            try:
                async with contextlib.nullcontext() if run.active else self._turns:
                    seq = await self._run_process(run, name)
            except Exception as error:  # one run's damaged folder must not end the daemon
                trouble = str(error) if isinstance(error, _Failed | folders.FolderHangs) else describe(error)
            else:
                return await self._conclude(id, name, seq)
            if self._is_long_over(id):
                await self._warn(id, f"tracking: {name} failed ({trouble}); given up")
                return await self._conclude(id, name, self._queries.newest_seq())
            if time.monotonic() - began > LONGEST_REST:  # it had been working
                rest, told = 1.0, ""
            if trouble != told:
                await self._warn(id, f"tracking: {name} failed ({trouble}); it will be tried again")
            self._resting.add((id, name))
            try:
                await asyncio.sleep(rest)
            finally:
                self._resting.remove((id, name))
            rest, told = min(4 * rest, LONGEST_REST), trouble
        return None

    async def _run_process(self, run: Run, name: str) -> int:
        """Returns the number of the newest event that it knew of."""
        folder, tag = RunFolder(Path(run.dir)), f"{name} {run.dir}"
        environment, seq = await folders.call(folder.root, lambda: Environment.read(folder.environment)), 0
        plan = await folders.call(folder.root, lambda: Plan.read(folder.plan))
        patience = plan.recipe.tracking.timeout_seconds + SPARE_SECONDS
        command = python("rlctl.trackers", name, run.id, interpreter=environment.interpreter)
        await folders.in_thread(lambda: processes.end_tagged(TAG, tag))  # those of a daemon that was killed
        with tempfile.TemporaryFile() as output:
            try:
                child = await asyncio.create_subprocess_exec(
                    *folders.command_in(folder.root, command),
                    stdin=asyncio.subprocess.PIPE,  # it ends when this closes
                    stdout=asyncio.subprocess.PIPE,
                    stderr=output,
                    env=environment.whole() | {"RLCTL_HOME": str(self._home.root), TAG: tag},
                    start_new_session=True,
                )
                assert child.stdout
                async with asyncio.timeout(patience) as limit:
                    async for line in child.stdout:
                        seq = int(line) if line.strip().isdigit() else seq
                        limit.reschedule(asyncio.get_running_loop().time() + patience)
                    status = await child.wait()
            except TimeoutError:
                raise _Failed(f"it hung for {duration(patience)}") from None
            finally:
                await folders.in_thread(lambda: processes.end_tagged(TAG, tag))
            if status < 0:
                raise _Failed(f"it was killed by signal {-status}")
            if status:
                output.seek(max(0, output.seek(0, 2) - 2**16))
                printed = environment.redact(output.read().decode(errors="replace"))
                raise _Failed(whole_words(printed.strip().rpartition("\n")[2], 300) or f"status {status}")
        return seq

    def _is_long_over(self, id: str) -> bool:
        query = "select count(*) from runs where id = ? and state != 'running' and changed_at < ?"
        return bool(self._store.one(query, id, time.time() - GIVE_UP_SECONDS))

    async def _conclude(self, id: str, name: str, seq: int) -> None:
        """Unless the run has started again since event `seq`."""
        again = "exists (select 1 from events where run = :run and kind = 'started' and seq > :seq)"
        query = f"update trackers set behind = {again} where run = :run and name = :name"
        await persistently(lambda: self._store.db.execute(query, {"run": id, "name": name, "seq": seq}))

    async def _warn(self, id: str, text: str) -> None:
        await persistently(lambda: self._store.add_event(id, Log("daemon", "warning", text)))


class _Failed(Exception):
    """What happened to a tracker's process."""
