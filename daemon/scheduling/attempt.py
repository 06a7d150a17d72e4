"""One attempt, as the daemon sees it: starting its driver, following it, and finding out why it ended."""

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
from rlctl.daemon.store.journals import Journals
from rlctl.daemon.store.writer import Store
from rlctl.errors import RlctlError
from rlctl.rpc.reports import Run
from rlctl.run import edits
from rlctl.run.events import PHASES, Ended
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system import locks, processes
from rlctl.system.environment import Environment, python
from rlctl.system.files import is_storage_lost
from rlctl.system.processes import ATTEMPT_TAG, DISK_FULL, START_MINUTES
from rlctl.system.resources import DeviceNames, Node
from rlctl.text.display import duration

T = TypeVar("T")
_POLL_SECONDS = 0.03
_WISH_POLL_SECONDS = 0.25  # while the folder does not answer
_NO_ROOM = 2**20
_OUTAGE_SECONDS = 30  # for which a driver is not ended though its folder cannot be read from here
_DOING = PHASES | {"starting": "starting", "save": "saving"}


class Attempt:
    def __init__(self, store: Store, cluster: Cluster, run: Run, number: int) -> None:
        self._store, self._cluster, self._run, self.number = store, cluster, run, number
        self.folder = RunFolder(Path(run.dir))
        self.journals = Journals(store, run.id, self.folder)
        placed = store.one("select nodes from attempts where run = ? and number = ?", run.id, number)
        self.nodes = msgspec.json.decode(placed, type=list[Node])
        self.recovery = Recovery()
        """The run's own settings, once they have been read."""
        self.out_of_patience = False
        """A pause is not waited for."""
        self.last_alive = time.time()
        self._adopted, self._ended = run.state != "queued", False
        self._driver: subprocess.Popen[bytes] | None = None
        self._pulse, self._pulse_at = "", time.monotonic()

    async def run(self) -> Ended:
        """Launch the attempt, unless an earlier daemon did, and follow it to its end."""
        task = asyncio.create_task(self._launch_and_follow())
        try:
            while not task.done():
                if folders.busy_seconds(self.folder.root) >= folders.BRIEF_SECONDS:
                    self.journals.note_delay(folders.FolderHangs(self.folder.root))
                    if self._must_end_now():
                        return Ended("paused", cause="requested")
                await asyncio.wait([task], timeout=_WISH_POLL_SECONDS)
            return task.result()
        finally:
            self._ended = True
            task.cancel()

    @property
    def _timeout(self) -> float:
        """A driver outlives a stall of its mount, so a folder that has a driver gets as long as any hang."""
        has_driver = self._adopted or self._driver
        return max(folders.TIMEOUT_SECONDS, 60 * self.recovery.hang_minutes if has_driver else 0)

    async def _in_folder(self, work: Callable[[], T]) -> T:
        return await folders.call(self.folder.root, work, self._timeout)

    async def read_recovery(self, seconds: float) -> None:
        folder = self.folder

        def read() -> Recovery:
            try:
                return edits.recipe_with(
                    Plan.read(folder.plan), edits.RequestedEdits.read(folder.requested_edits).edits
                ).recovery
            except Exception:  # the attempt has its own way to report a folder that is gone
                return Recovery()

        self.recovery = await folders.call(folder.root, read, seconds)

    async def _launch_and_follow(self) -> Ended:
        folder = self.folder
        await self.read_recovery(self._timeout)
        if self._run.state != "running" and not await self._in_folder(folder.attempt(self.number).exists):
            await self._prepare()
            try:
                ray = await asyncio.to_thread(self._cluster.ensure)
            except RlctlError as error:
                return Ended("queued", str(error), cause="lost_ray")
            if self._store.wish(self._run.id):
                return Ended("paused", cause="requested")
            await folders.call(folder.root, lambda: self._launch(ray), _OUTAGE_SECONDS)
            self._pulse_at = time.monotonic()
        elif not await self._in_folder(
            lambda: locks.is_locked(folder.lock)
        ):  # it ended while no daemon watched
            with contextlib.suppress(OSError):
                self.last_alive = (await self._in_folder(folder.heartbeat(self.number).stat)).st_mtime
        verdict = await self._follow()
        word = self._store.last_word(self._run.id, self.number)
        # A driver that is being killed may still report its workers' deaths.
        if word and (word.state in ("succeeded", "paused") or word.cause == "guard"):
            return word
        if word and word.state == "failed" and not verdict:
            return word
        if not verdict:  # a driver hears of a lost node first, and takes it for a lost worker
            await self._cluster.catch_up()
        return verdict or self._machine_trouble() or word or await self._explain_silence()

    async def _prepare(self) -> None:
        """Record what earlier attempts have left, and fetch the weights that the run starts from."""
        folder = self.folder
        if self._store.backlog(self._run.id):
            await self.journals.clear_backlog(self.number - 1)
        else:
            await self.journals.finish(self.number - 1)
        source = (await self._in_folder(lambda: Plan.read(folder.plan))).source
        if source and not await self._in_folder(folder.start.exists):
            history = lineage.checkpoint_history(self._store.db, source.run)
            await folders.call_long(Path(source.dir), lambda: lineage.take_source(folder, history))
        if source:
            with contextlib.suppress(folders.FolderHangs):  # the parent then keeps a checkpoint too many
                await folders.call(Path(source.dir), lambda: lineage.forget_need(folder))

    def _launch(self, ray: dict[str, str]) -> None:
        """Runs in the folder's thread. If the folder hangs, the attempt may end before this does."""
        folder, environment = self.folder, Environment.read(self.folder.environment)
        # The driver and its reward processes hold no device, so they see none.
        variables = DeviceNames().variables() | environment.whole()
        variables |= ray | {ATTEMPT_TAG: str(folder.root), "SPT_NOENV": "1"}
        # Locked here and handed over, so that the driver counts as alive from its first instant.
        lock = locks.try_lock(folder.lock)
        if lock is None:
            raise RlctlError(
                str(folder.root), "another driver is using this folder", "End it, then `rlctl resume`."
            )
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
        """Until the driver is gone and its journal is read. Returns why it was killed here, if it was."""
        verdict, failures = None, 0
        while True:
            try:
                alive, pulse = await self._in_folder(self._look)
                taken = await self.journals.follow(self.number, self._timeout)
                if alive:
                    self.last_alive = time.time()
                    verdict = (
                        verdict or await self._obey() or self._machine_trouble() or await self._hang(pulse)
                    )
            except OSError as error:
                if not is_storage_lost(error) or (failures := failures + 1) > _OUTAGE_SECONDS:
                    raise
                await asyncio.sleep(1)
                continue
            failures = 0
            if not alive and not taken:
                return verdict
            if alive and verdict:
                await self.end_processes()
            await asyncio.sleep(0 if taken else _POLL_SECONDS)

    def _look(self) -> tuple[bool, str]:
        """Whether the driver lives, and its pulse."""
        pulse = "starting"
        with contextlib.suppress(FileNotFoundError):
            pulse = self.folder.heartbeat(self.number).read_text() or pulse
        return locks.is_locked(self.folder.lock), pulse

    def _must_end_now(self) -> bool:
        if not (wish := self._store.wish(self._run.id)):
            return False
        # Before it runs, an attempt has nothing that a pause would need to save.
        running = self._store.one("select state = 'running' from runs where id = ?", self._run.id)
        return wish.state == "cancelled" or self.out_of_patience or not running

    async def _obey(self) -> Ended | None:
        if self._must_end_now():
            return Ended("paused", cause="requested")
        if self._store.wish(self._run.id):
            await self._in_folder(self.folder.pause_request(self.number).touch)
        return None

    def _machine_trouble(self) -> Ended | None:
        if self._cluster.is_lost():
            return Ended("queued", "Ray was lost, or the machine was restarted", cause="lost_ray")
        if (present := self._cluster.nodes) is not None and not self._cluster.single_machine:
            alive = {node.id for node in present if node.alive}
            for node in self.nodes:
                if node.id not in alive:
                    return Ended("queued", f"node {node.name} was lost", cause="lost_node", node=node.name)
        return None

    async def _hang(self, pulse: str) -> Ended | None:
        """By this process's own clock, which stands still while the machine sleeps."""
        if pulse != self._pulse:
            self._pulse, self._pulse_at = pulse, time.monotonic()
        phase = pulse.partition(" ")[0]
        limit = 60 * max(self.recovery.hang_minutes, START_MINUTES * (phase == "starting"))
        if time.monotonic() - self._pulse_at < limit:
            return None
        doing = _DOING.get(phase, "between phases")
        blamed = self.nodes[0].name if len(self.nodes) == 1 and phase in ("sample", "train", "score") else ""
        stacks = await self._in_folder(lambda: outputs.stacks(self.folder, self.number))
        return Ended("queued", f"no progress for {duration(limit)}, while {doing}", stacks, "hang", blamed)

    async def _explain_silence(self) -> Ended:
        folder = self.folder
        if not await self._in_folder(folder.lock.exists):
            return Ended("failed", f"{folder.root}: the run's folder was deleted", cause="error")
        status = None
        if self._driver:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = await asyncio.to_thread(self._driver.wait, 10)
        free_bytes = await self._in_folder(lambda: shutil.disk_usage(folder.root).free)
        if status == DISK_FULL or free_bytes < _NO_ROOM:
            return Ended("paused", f"no room in {folder.root}", cause="disk_full")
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
        """Those on this machine. Ray ends the others with the driver's job."""
        gone = await folders.in_thread(lambda: processes.end_tagged(ATTEMPT_TAG, str(self.folder.root)))
        if self._driver:
            self._driver.poll()
        return gone
