"""A group of workers as Ray actors. They belong to the driver's Ray job, and end with it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import psutil
import ray

from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.faults import OOM_REMEDIES, Fault, OutOfHostMemory, WorkerDied
from rlctl.engine.workers.actor import WorkerActor, submit
from rlctl.engine.workers.group import TrainerGroup
from rlctl.engine.workers.heartbeat import Heartbeat
from rlctl.engine.workers.interface import Worker
from rlctl.engine.workers.rpc import Call
from rlctl.run import events
from rlctl.system.processes import WORKER_START_SECONDS, is_alive
from rlctl.system.resources import Node

_RESTART_SECONDS = 2.0 * WORKER_START_SECONDS  # to register with Ray, and then to import torch


class RayWorkerGroup(TrainerGroup):
    def __init__(
        self,
        role: str,
        create_actors: Callable[[], list[Any]],
        nodes: list[Node],
        pools: dict[str, "RayWorkerGroup"],
        heartbeat: Heartbeat,
        *,
        has_servers: bool,
        local: bool,
    ) -> None:
        """Start an actor on each of `nodes`, without waiting. Only the trainers' group has `pools`. `local`
        says that all of the run's workers are on the driver's machine."""
        self.size = len(nodes)
        self.pools = pools
        self._role, self._create_actors, self._nodes = role, create_actors, nodes
        self._heartbeat, self._has_servers = heartbeat, has_servers
        # A pool would keep the lost steps' requests and weights. Only locally can `stop` see processes end.
        self.is_replaceable = local and not pools
        self._start()

    def _start(self) -> None:
        self._actors: list[Any] = self._create_actors()
        self._processes: list[list[events.Worker]] = [[] for _ in self._actors]
        teachers = {name: pool._actors for name, pool in self.pools.items() if name != "policy"}
        start = Call.of(WorkerActor.start, teachers)
        self._starting = [submit(actor, WorkerActor.execute, start) for actor in self._actors]

    async def wait_started(self) -> None:
        self._processes = await gather_or_cancel(
            self._result(rank, reference) for rank, reference in enumerate(self._starting)
        )
        for pool in self.pools.values():
            await pool.wait_started()

    @property
    def processes(self) -> list[events.Worker]:
        """The processes of this group and of its pools."""
        groups = (self, *self.pools.values())
        return [process for group in groups for of_rank in group._processes for process in of_rank]

    @property
    def devices(self) -> list[str]:
        return [processes[0].device for processes in self._processes]

    async def send(self, rank: int, call: Call) -> Any:
        result = await self._result(
            rank, submit(self._actors[rank], WorkerActor.execute, call), call.rpc.phase
        )
        if call.is_to(Worker.load_models):  # which may have started a server
            self._processes[rank] = await self.call(rank, WorkerActor.processes)
        # Ranks that have finished writing would hide one that is stuck, as would a wait for a frozen server.
        waited_in_vain = self._has_servers and call.is_to(Worker.sample) and not result
        if not call.rpc.polling and not waited_in_vain:
            self._heartbeat.beat()
        return result

    async def stop(self) -> None:
        """Kill the workers of a replaceable group, and wait until their devices are free."""
        self._heartbeat.beat("starting")
        dying = []
        for actor, processes in zip(self._actors, self._processes, strict=True):
            with contextlib.suppress(psutil.Error):
                dying.append(psutil.Process(processes[0].pid))
            ray.kill(actor)
        async with self._restart_timeout():
            while any(is_alive(process) for process in dying):
                await asyncio.sleep(0.01)

    async def start_again(self) -> None:
        self._start()
        async with self._restart_timeout():
            await self.wait_started()

    @contextlib.asynccontextmanager
    async def _restart_timeout(self) -> AsyncIterator[None]:
        """Limit a wait for Ray, since a Ray that was lost never answers."""
        try:
            async with asyncio.timeout(_RESTART_SECONDS):
                yield
        except TimeoutError:
            raise Fault(self._role, "it could not be replaced in time", "lost_worker") from None

    async def restart(self, rank: int) -> None:
        """Replace a pool's worker. Calls fail until Ray has a new process, and a lost node never has one."""
        self._heartbeat.beat("starting")
        actor = self._actors[rank]
        deadline = time.monotonic() + _RESTART_SECONDS
        with contextlib.suppress(ray.exceptions.RayError):
            await submit(actor, WorkerActor.exit_for_restart)
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                while True:
                    with contextlib.suppress(ray.exceptions.RayError):
                        await submit(actor, WorkerActor.ping)
                        break
                    await asyncio.sleep(0.2)
        except TimeoutError:
            node = self._nodes[rank].name
            raise Fault(f"node {node}", f"{self._role} {rank} did not come back", "lost_node", node) from None
        await self.call(rank, WorkerActor.start, {})

    async def _result(self, rank: int, reference: Any, phase: str = "loading") -> Any:
        result, error = await self._await_actor(rank, reference, phase)
        # A trainer's error may only follow from another worker's death, which is then the error to report.
        if isinstance(error, Fault) and not error.node and self._role == "trainer":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(3):
                    await gather_or_cancel(
                        group._await_actor(peer, submit(actor, WorkerActor.ping))
                        for group in (self, *self.pools.values())
                        for peer, actor in enumerate(group._actors)
                    )
        if error:
            raise error
        return result

    async def _await_actor(self, rank: int, reference: Any, phase: str = "loading") -> Any:
        """Await an object reference, and turn the death of the actor into one of rlctl's errors."""
        worker, node = f"{self._role} {rank}", self._nodes[rank].name
        try:
            return await reference
        except ray.exceptions.OutOfMemoryError:
            remedy = "Use nodes with more memory, or a smaller model."
            if phase == "weight sync":
                remedy = OOM_REMEDIES[phase]
            raise OutOfHostMemory(
                phase, f"out of memory on {node}, where Ray ended {worker}", remedy
            ) from None
        except ray.exceptions.RayError as death:
            cause = f"its process on {node} was lost"
            if getattr(death, "preempted", False):
                fault = Fault(worker, cause, "preempted")
            else:
                fault = WorkerDied(worker, cause, "lost_worker", node)
            fault.add_note(str(death)[-2000:])
            raise fault from None
