"""Workers as Ray actors. They belong to the driver's Ray job, and end with it."""

import asyncio
import contextlib
import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import msgspec
import psutil
import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.faults import REMEDIES, Fault, OutOfHostMemory, WorkerDied, phase_of
from rlctl.engine.workers.actor import WorkerActor
from rlctl.engine.workers.group import title
from rlctl.engine.workers.heartbeat import Heartbeat
from rlctl.engine.workers.pools import Pool
from rlctl.errors import BadInput, describe
from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import STARTUP, python
from rlctl.system.processes import ATTEMPT_TAG, is_alive
from rlctl.system.resources import Node

_RESTART_SECONDS = 60.0


def start_workers(
    folder: RunFolder,
    attempt: int,
    plan: Plan,
    recipe: Recipe,
    pulse: Heartbeat,
    tell: Callable[[Fault | None], None],
) -> "RayWorkerGroup":
    """Ask for all devices at once, and start a worker on each. Returns the trainers, without waiting."""
    nodes = msgspec.json.decode(folder.placement(attempt).read_bytes(), type=list[Node])
    each, count = plan.demand.each, recipe.workers_per_node
    try:
        ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, TimeoutError, ray.exceptions.RayError) as error:
        raise Fault("Ray", f"it cannot be reached ({describe(error)[:300]})", "lost_ray") from None
    here = ray.get_runtime_context().get_node_id()
    placement = placement_group(
        [dict(zip(("CPU", "GPU", "NPU"), each.counts, strict=True))] * len(nodes),
        bundle_label_selector=[{"ray.io/node-id": node.id or here} for node in nodes],
    )
    bundles = [PlacementGroupSchedulingStrategy(placement, index) for index in range(len(nodes))]
    elsewhere = {
        node.name: bundle for node, bundle in zip(nodes, bundles, strict=True) if node.id not in ("", here)
    }
    servers = {name: one for name, one in recipe.pools.items() if isinstance(one, Engine) and one.is_server}
    _require_shared_storage(
        elsewhere,
        folder.attempt(attempt),
        [
            sys.executable,
            *filter(None, (plan.draft_model, *(one.python for one in servers.values()))),
            *(one.folder for one in (plan.model, *plan.scorers.values())),
        ],
    )

    # Also those that are empty here, or the worker would keep what Ray was started with.
    variables = {name: os.environ.get(name, "") for name in (*STARTUP, ATTEMPT_TAG)}
    interpreter = shlex.join(python("rlctl.engine.workers.launch", str(folder.root)))
    host: Any = ray.remote(WorkerActor)

    def hire(role: str, devices: int, width: int, pools: dict[str, RayWorkerGroup]) -> RayWorkerGroup:
        """Each worker gets `width` of a node's `devices`; with none, it will borrow the trainers'."""
        places = [
            (node, bundle)
            for node, bundle in zip(nodes, bundles, strict=True)
            for _ in range((devices or plan.demand.trainers_per_node) // width)
        ]
        cpus, gpus, npus = (amount // count * width * bool(devices) for amount in each.counts)

        def create_actors() -> list[Any]:
            if role == "trainer":
                folder.rendezvous(attempt).unlink(missing_ok=True)
            return [
                host.options(
                    num_cpus=cpus,
                    num_gpus=gpus,
                    resources={"NPU": npus} if npus else None,
                    runtime_env={"env_vars": variables, "py_executable": interpreter},
                    scheduling_strategy=bundle,
                    max_restarts=0 if role == "trainer" else -1,  # which keeps the trainers' handles good
                ).remote(folder, attempt, role, rank, node, recipe.recovery.hang_minutes)
                for rank, (node, bundle) in enumerate(places)
            ]

        homes, serves = [node for node, _ in places], role in servers
        return RayWorkerGroup(
            title(role), create_actors, homes, pools, pulse, tell, serves=serves, local=not elsewhere
        )

    pools = {
        name: hire(name, one.devices_per_node, one.width if isinstance(one, Engine) else 1, {})
        for name, one in recipe.pools.items()
    }
    return hire("trainer", plan.demand.trainers_per_node, 1, pools)


class RayWorkerGroup:
    def __init__(
        self,
        role: str,
        create_actors: Callable[[], list[Any]],
        nodes: list[Node],
        others: dict[str, "RayWorkerGroup"],
        pulse: Heartbeat,
        tell: Callable[[Fault | None], None],
        *,
        serves: bool,
        local: bool,
    ) -> None:
        """`local` says that all of the run's workers are on the driver's machine."""
        self.size, self.pools = len(nodes), {name: Pool(one, tell) for name, one in others.items()}
        self._role, self._create_actors, self._nodes, self._pulse = role, create_actors, nodes, pulse
        self._others, self._serves = [*others.values()], serves
        self._teachers: dict[str, list[Any]] = {
            name: one._actors for name, one in others.items() if name != "policy"
        }
        # A pool would keep the lost steps' requests and weights. Only locally can `stop` see processes end.
        self.is_replaceable = local and not others
        self._start()

    def _start(self) -> None:
        self._actors: list[Any] = self._create_actors()
        self._processes: list[list[events.Worker]] = [[] for _ in self._actors]
        self._starting = [actor.call.remote("start", self._teachers) for actor in self._actors]

    async def stop(self) -> None:
        """Kill the workers of a replaceable group, and wait until their devices are free."""
        self._pulse.beat("starting")
        dying = []
        for actor, own in zip(self._actors, self._processes, strict=True):
            with contextlib.suppress(psutil.Error):
                dying.append(psutil.Process(own[0].pid))
            ray.kill(actor)
        async with self._within_restart_time():
            while any(map(is_alive, dying)):
                await asyncio.sleep(0.01)

    async def start_anew(self) -> None:
        self._start()
        async with self._within_restart_time():
            await self.started()

    @contextlib.asynccontextmanager
    async def _within_restart_time(self) -> AsyncIterator[None]:
        """A Ray that was lost never answers."""
        try:
            async with asyncio.timeout(_RESTART_SECONDS):
                yield
        except TimeoutError:
            raise Fault(self._role, "it could not be replaced in time", "lost_worker") from None

    async def started(self) -> None:
        self._processes = await gather_or_cancel(self._result(*call) for call in enumerate(self._starting))
        for group in self._others:
            await group.started()

    @property
    def processes(self) -> list[events.Worker]:
        """With those of its pools."""
        return [one for group in (self, *self._others) for own in group._processes for one in own]

    @property
    def devices(self) -> list[str]:
        return [own[0].device for own in self._processes]

    async def call(self, rank: int, method: str, *arguments: Any) -> Any:
        result = await self._result(rank, self._actors[rank].call.remote(method, *arguments), method)
        if method == "load_models":
            self._processes[rank] = await self.call(rank, "processes")
        # Ranks that have finished writing would hide one that is stuck, as would a wait for a frozen server.
        if method != "saved" and not (self._serves and method == "sample" and not result):
            self._pulse.beat()
        return result

    async def restart(self, rank: int) -> None:
        """Calls fail until Ray has started the new process. On a lost node, none comes."""
        self._pulse.beat("starting")
        actor, deadline = self._actors[rank], time.monotonic() + _RESTART_SECONDS
        with contextlib.suppress(ray.exceptions.RayError):
            await actor.leave.remote()
        while True:
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    with contextlib.suppress(ray.exceptions.RayError):
                        await actor.ping.remote()
                        break
                    await asyncio.sleep(0.2)
            except TimeoutError:
                node = self._nodes[rank].name
                raise Fault(
                    f"node {node}", f"{self._role} {rank} did not come back", "lost_node", node
                ) from None
        await self.call(rank, "start", {})

    async def _result(self, rank: int, call: Any, method: str = "") -> Any:
        result, error = await self._outcome(rank, call, method)
        # If a peer died, that is the news.
        if isinstance(error, Fault) and not error.node and self._role == "trainer":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(3):
                    await gather_or_cancel(
                        group._outcome(peer, one.ping.remote())
                        for group in (self, *self._others)
                        for peer, one in enumerate(group._actors)
                    )
        if error:
            raise error
        return result

    async def _outcome(self, rank: int, call: Any, method: str = "") -> Any:
        try:
            return await call
        except ray.exceptions.OutOfMemoryError:
            phase = phase_of(method)
            raise OutOfHostMemory(
                phase,
                f"out of memory on {self._nodes[rank].name}, where Ray ended {self._role} {rank}",
                REMEDIES[phase]
                if phase == "weight sync"
                else "Use nodes with more memory, or a smaller model.",
            ) from None
        except ray.exceptions.RayError as death:
            node = self._nodes[rank].name
            preempted = getattr(death, "preempted", False)
            fault = (Fault if preempted else WorkerDied)(
                f"{self._role} {rank}",
                f"its process on {node} was lost",
                "preempted" if preempted else "lost_worker",
                "" if preempted else node,
            )
            fault.add_note(str(death)[-2000:])
            raise fault from None


def _require_shared_storage(bundles: dict[str, Any], folder: Path, paths: list[str]) -> None:
    """Each node must see the paths, read what is written here, and write what can be read here."""

    def probe(
        word: Path, echo: Path, paths: list[Path]
    ) -> str:  # Ray sends it whole: it needs no rlctl there
        try:
            echo.write_text(word.read_text())
            return next((f"{path} is missing there" for path in paths if not path.exists()), "")
        except OSError as error:
            return f"{error.filename}: {error.strerror}"

    if not bundles:
        return
    word, task = folder / "probe", ray.remote(probe)
    word.write_text(secrets.token_hex(8))
    echoes = {name: folder / f"probe-{index}" for index, name in enumerate(bundles)}
    calls: dict[str, Any] = {
        name: task.options(num_cpus=0, max_retries=0, scheduling_strategy=bundles[name]).remote(
            word, echo, list(map(Path, paths))
        )
        for name, echo in echoes.items()
    }
    for name, call in calls.items():
        try:
            trouble = ray.get(call)
        except ray.exceptions.RayError as error:
            raise Fault(f"node {name}", f"it was lost ({describe(error)[:300]})", "lost_node", name) from None
        if trouble or not echoes[name].exists() or echoes[name].read_text() != word.read_text():
            raise BadInput(
                f"node {name}",
                f"it shares no storage with the daemon ({trouble or 'what it wrote is not seen'})",
                "Give every node the run's folder (`daemon start --runs`), the model and the Python "
                "environment at the same paths. Then `rlctl resume`.",
            )
