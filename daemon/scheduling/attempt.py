"""Launches an attempt's driver, follows it, and finds out why it ended."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from rlctl.config.schema.recovery import Recovery
from rlctl.daemon.files import folders, outputs
from rlctl.daemon.scheduling.cluster import Cluster
from rlctl.daemon.store import lineage
from rlctl.daemon.store.journals import JournalReader
from rlctl.daemon.store.writer import Store
from rlctl.errors import RlctlError
from rlctl.rpc.reports import Run
from rlctl.run import edits
from rlctl.run.events import PHASES, Ended
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, SourceRun
from rlctl.system import locks, processes
from rlctl.system.environment import Environment, python
from rlctl.system.files import is_storage_lost, make_private
from rlctl.system.processes import ATTEMPT_TAG, DISK_FULL, START_MINUTES
from rlctl.system.resources import DeviceNames, Node
from rlctl.text.display import duration

T = TypeVar("T")
_POLL_SECONDS = 0.03
_HANGING_POLL_SECONDS = 0.25  # while the folder does not answer
_DISK_FULL_BYTES = 2**20
_OUTAGE_SECONDS = 30  # how long a driver may run on while the daemon cannot read its folder
_ACTIVITIES = PHASES | {"starting": "starting", "save": "saving"}
_STOPPED_ON_REQUEST = Ended("paused", cause="requested")


class Attempt:
    def __init__(self, store: Store, cluster: Cluster, run: Run, number: int) -> None:
        self._store = store
        self._cluster = cluster
        self._run = run
        self.number = number
        self.folder = RunFolder(Path(run.dir))
        self.journals = JournalReader(store, run.id, self.folder)
        self.nodes = msgspec.json.decode(store.attempt_column(run.id, number, "nodes"), type=list[Node])
        self.recovery = Recovery()
        """The defaults, until `read_recovery` has read the run's settings."""
        self.grace_expired = False
        """Whether a requested pause kills the driver without waiting for a checkpoint."""
        self.last_alive = time.time()
        self._adopted = run.state != "queued"
        self._ended = False
        self._driver: subprocess.Popen[bytes] | None = None
        self._heartbeat = ""
        self._heartbeat_at = time.monotonic()

    async def run(self) -> Ended:
        """Launch the attempt, unless an earlier daemon did, and follow it to its end."""
        task = asyncio.create_task(self._launch_and_follow())
        try:
            while not task.done():
                if folders.busy_seconds(self.folder.root) >= folders.BRIEF_SECONDS:
                    self.journals.report_delay(folders.FolderHangs(self.folder.root))
                    if self._must_end_now():
                        return _STOPPED_ON_REQUEST
                await asyncio.wait([task], timeout=_HANGING_POLL_SECONDS)
            return task.result()
        finally:
            self._ended = True
            task.cancel()

    @property
    def _timeout(self) -> float:
        """The timeout of a folder access. A driver survives a stalled mount, which then counts as a hang."""
        if self._adopted or self._driver:
            return max(folders.TIMEOUT_SECONDS, 60 * self.recovery.hang_minutes)
        return folders.TIMEOUT_SECONDS

    async def _in_folder(self, work: Callable[[], T]) -> T:
        return await folders.call(self.folder.root, work, self._timeout)

    async def read_recovery(self, seconds: float) -> None:
        def read() -> Recovery:
            try:
                requested = edits.RequestedEdits.read(self.folder.requested_edits)
                return edits.recipe_with(Plan.read(self.folder.plan), requested.edits).recovery
            except Exception:  # a missing or damaged folder is reported elsewhere
                return Recovery()

        self.recovery = await folders.call(self.folder.root, read, seconds)

    async def _launch_and_follow(self) -> Ended:
        folder = self.folder
        await self.read_recovery(self._timeout)
        if self._run.state != "running" and not await self._in_folder(folder.attempt(self.number).exists):
            plan = await self._in_folder(lambda: Plan.read(folder.plan))
            if plan.demand != self._run.demand:  # a daemon died as it changed the run's layout
                self._store.write(lambda: self._store.set_demand(self._run.id, plan.demand))
                return Ended("queued", "the run's layout has changed", cause="preempted")
            await self._prepare(plan.source)
            try:
                ray_variables = await asyncio.to_thread(self._cluster.ensure_running)
            except RlctlError as error:
                return Ended("queued", str(error), cause="lost_ray")
            if self._store.requested_action(self._run.id):
                return _STOPPED_ON_REQUEST
            await folders.call(folder.root, lambda: self._launch(ray_variables), _OUTAGE_SECONDS)
            self._heartbeat_at = time.monotonic()
        elif not await self._in_folder(lambda: locks.is_locked(folder.lock)):
            with contextlib.suppress(OSError):  # the driver ended while no daemon was running
                self.last_alive = (await self._in_folder(folder.heartbeat(self.number).stat)).st_mtime
        kill_reason = await self._follow()
        reported = self._store.reported_ending(self._run.id, self.number)
        if reported and (reported.state in ("succeeded", "paused") or reported.cause == "guard"):
            return reported
        if kill_reason:  # a driver that is being killed may still report its workers' deaths
            return kill_reason
        if reported and reported.state == "failed":
            return reported
        await self._cluster.refresh_nodes()  # the driver sees a lost node first, and reports a lost worker
        return self._check_cluster() or reported or await self._diagnose_exit()

    async def _prepare(self, source: SourceRun | None) -> None:
        """Ingest what earlier attempts have left, and link the weights that the run starts from."""
        folder = self.folder
        if self._store.backlog(self._run.id):
            await self.journals.clear_backlog(self.number - 1)
        else:
            await self.journals.ingest_remaining(self.number - 1)
        if not source:
            return
        if not await self._in_folder(folder.start.exists):
            history = lineage.checkpoint_history(self._store.db, source.run)
            await folders.call_long(Path(source.dir), lambda: lineage.link_source_weights(folder, history))
        with contextlib.suppress(folders.FolderHangs):  # the parent then keeps one checkpoint too many
            await folders.call(Path(source.dir), lambda: lineage.unregister_dependency(folder))

    def _launch(self, ray_variables: dict[str, str]) -> None:
        """Start the driver, from the folder's thread. If the folder hangs, the attempt may end first."""
        folder = self.folder
        make_private(folder.environment)  # Kubernetes opens a volume's files to the pod's `fsGroup`
        environment = Environment.read(folder.environment)
        # The driver and its reward processes hold no device, so they see none.
        variables = DeviceNames().variables() | environment.with_secrets()
        variables |= ray_variables | {ATTEMPT_TAG: str(folder.root), "SPT_NOENV": "1"}
        # The driver inherits the lock, so that it counts as alive from its first instant.
        lock = locks.try_lock(folder.lock)
        if lock is None:
            fix = "End it, then `rlctl resume`."
            raise RlctlError(str(folder.root), "another driver is using this folder", fix)
        try:
            folder.attempt(self.number).mkdir(parents=True)
            folder.placement(self.number).write_bytes(msgspec.json.encode(self.nodes))
            with folder.output(self.number, "driver").open("ab") as output:
                arguments = str(folder.root), str(self.number), str(lock)
                self._driver = subprocess.Popen(
                    python("rlctl.engine.launch", *arguments, interpreter=environment.interpreter),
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
        if self._ended:
            self._driver.kill()
            self._driver.wait()

    async def _follow(self) -> Ended | None:
        """Ingest the journal until the driver is gone. If the daemon killed the driver, return why."""
        kill_reason = None
        storage_failures = 0
        while True:
            try:
                alive, heartbeat = await self._in_folder(self._poll_driver)
                had_entries = await self.journals.ingest_new(self.number, self._timeout)
                if alive:
                    self.last_alive = time.time()
                    kill_reason = kill_reason or await self._reason_to_kill(heartbeat)
            except OSError as error:
                storage_failures += 1
                if not is_storage_lost(error) or storage_failures > _OUTAGE_SECONDS:
                    raise
                await asyncio.sleep(1)
                continue
            storage_failures = 0
            if not alive and not had_entries:
                return kill_reason
            if alive and kill_reason:
                await self.end_processes()
            await asyncio.sleep(0 if had_entries else _POLL_SECONDS)

    def _poll_driver(self) -> tuple[bool, str]:
        """Return whether the driver is alive, and its heartbeat."""
        heartbeat = "starting"
        with contextlib.suppress(FileNotFoundError):
            heartbeat = self.folder.heartbeat(self.number).read_text() or heartbeat
        return locks.is_locked(self.folder.lock), heartbeat

    def _must_end_now(self) -> bool:
        action = self._store.requested_action(self._run.id)
        if not action:
            return False
        # An attempt that is still starting has nothing that a pause would need to save.
        is_running = self._store.column(self._run.id, "state") == "running"
        return action.state == "cancelled" or self.grace_expired or not is_running

    async def _reason_to_kill(self, heartbeat: str) -> Ended | None:
        """Return why the driver must be killed, if it must. A pause that can wait is passed on to it."""
        if self._must_end_now():
            return _STOPPED_ON_REQUEST
        if self._store.requested_action(self._run.id):
            await self._in_folder(self.folder.pause_request(self.number).touch)
        return self._check_cluster() or await self._check_heartbeat(heartbeat)

    def _check_cluster(self) -> Ended | None:
        if self._cluster.is_lost():
            return Ended("queued", "Ray was lost, or the machine was restarted", cause="lost_ray")
        if self._cluster.nodes is not None and not self._cluster.single_machine:
            alive = {node.id for node in self._cluster.nodes if node.alive}
            for node in self.nodes:
                if node.id not in alive:
                    return Ended("queued", f"node {node.name} was lost", cause="lost_node", node=node.name)
        return None

    async def _check_heartbeat(self, heartbeat: str) -> Ended | None:
        """Detect a hang. The monotonic clock stands still while the machine sleeps, so sleep is no hang."""
        if heartbeat != self._heartbeat:
            self._heartbeat = heartbeat
            self._heartbeat_at = time.monotonic()
        phase = heartbeat.partition(" ")[0]
        limit = 60 * max(self.recovery.hang_minutes, START_MINUTES if phase == "starting" else 0)
        if time.monotonic() - self._heartbeat_at < limit:
            return None
        reason = f"no progress for {duration(limit)}, while {_ACTIVITIES.get(phase, 'between phases')}"
        blamed = self.nodes[0].name if len(self.nodes) == 1 and phase in ("sample", "train", "score") else ""
        stacks = await self._in_folder(lambda: outputs.stacks(self.folder, self.number))
        return Ended("queued", reason, stacks, "hang", blamed)

    async def _diagnose_exit(self) -> Ended:
        """Find out why a driver exited without reporting an ending."""
        folder = self.folder
        if not await self._in_folder(folder.lock.exists):
            return Ended("failed", f"{folder.root}: the run's folder was deleted", cause="error")
        status = None
        if self._driver:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = await asyncio.to_thread(self._driver.wait, 10)
        free_bytes = await self._in_folder(lambda: shutil.disk_usage(folder.root).free)
        if status == DISK_FULL or free_bytes < _DISK_FULL_BYTES:
            return Ended("paused", f"no space left in {folder.root}", cause="disk_full")
        tail = await self._in_folder(lambda: outputs.tail(folder, folder.output(self.number, "driver")))
        if status is None:
            return Ended("queued", "the driver was lost while no daemon watched it", tail, "lost_driver")
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            return Ended("queued", f"the driver {how}", tail, "lost_driver")
        if not await self._in_folder(folder.journal(self.number).exists):
            return Ended("failed", f"the driver did not start, with status {status}", tail, "error")
        return Ended("queued", f"the driver exited with status {status}", tail, "lost_driver")

    async def end_processes(self) -> bool:
        """Kill the attempt's processes on this machine. Ray ends the others with the driver's job."""
        gone = await folders.in_thread(lambda: processes.end_tagged(ATTEMPT_TAG, str(self.folder.root)))
        if self._driver:
            self._driver.poll()
        return gone
