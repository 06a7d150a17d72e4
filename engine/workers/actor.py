"""The Ray actor around a worker: it sets up the run's environment before torch is imported."""

import os
import socket
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray

from rlctl.engine.common.faults import Fault, out_of_memory, phase_of
from rlctl.engine.workers.group import ascending, title
from rlctl.engine.workers.heartbeat import WorkerHeartbeat
from rlctl.errors import RlctlError, describe
from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system import ray_logs
from rlctl.system.environment import Environment
from rlctl.system.processes import CLUSTER_TAG, START_MINUTES
from rlctl.system.resources import VISIBLE, Node

_KEPT_FROM_RAY = ("RAY_", "RLCTL_", *VISIBLE.values(), "SPT_NOENV")
_STARTING = ("start", "load_models", "restore")


def _interface(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return "lo0" if sys.platform == "darwin" else "lo"


def _begin_call(name: str, actor: Any, *arguments: Any) -> Callable[[], Any]:
    """From one worker straight to another, so that large results never pass through the driver."""
    call = actor.call.remote(*arguments)

    def wait() -> Any:
        try:
            result, error = ray.get(call)
        except ray.exceptions.RayError as death:
            raise Fault(name, f"it was lost ({describe(death)[:300]})", "lost_worker") from None
        if error:
            raise error
        return result

    return wait


class WorkerActor:
    def __init__(
        self, folder: RunFolder, attempt: int, role: str, rank: int, node: Node, hang_minutes: float
    ) -> None:
        self._folder, self._attempt, self._rank, self._node = folder, attempt, rank, node
        self._role, self._hang_minutes = role, hang_minutes
        self._name = f"{title(role)} {rank}"
        self._pulse = WorkerHeartbeat(folder.attempt(attempt), f"{title(role)}-{rank}", hang_minutes)
        self._worker: Any = None
        """None too in the process that Ray starts in place of a lost one."""

    def _start(self, pools: dict[str, list[Any]]) -> list[events.Worker]:
        output = os.open(
            self._folder.output(self._attempt, f"{title(self._role)}-{self._rank}"),
            os.O_WRONLY | os.O_CREAT | os.O_APPEND,
            0o600,
        )
        for stream in (1, 2):
            os.dup2(output, stream)
        if CLUSTER_TAG in os.environ:  # rlctl started this node's Ray, and no daemon may run here
            ray_logs.prune(Path(os.environ["RAY_TMPDIR"]))
        plan = Plan.read(self._folder.plan)
        interface = _interface(self._node.address if plan.demand.nodes > 1 else "127.0.0.1")
        kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_FROM_RAY)}
        if npus := kept.get(VISIBLE["npu"]):
            kept[VISIBLE["npu"]] = ascending(npus.split(","))
        os.environ.clear()
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        os.environ.update({"HCCL_SOCKET_IFNAME": interface} if plan.demand.nodes > 1 else {})
        # Read from a file, because Ray writes a runtime environment to its logs, secrets and all.
        os.environ.update(Environment.read(self._folder.environment).whole() | kept)

        from transformers.utils.logging import disable_progress_bar

        from rlctl.engine.workers.roles import open_role

        disable_progress_bar()
        lines = {
            name: [partial(_begin_call, name, actor) for actor in actors] for name, actors in pools.items()
        }
        self._worker = open_role(plan, self._role, self._rank, self._folder, self._attempt, lines)
        self._recipe = plan.recipe
        return self._processes()

    def _processes(self) -> list[events.Worker]:
        """Its own, and its server's."""
        variable = VISIBLE.get(self._recipe.resources.accelerator, "")
        pids = {title(self._role): os.getpid(), **getattr(self._worker, "server_pids", {})}
        return [
            events.Worker(role, self._node.name, pid, self._rank, os.environ.get(variable, ""))
            for role, pid in pids.items()
        ]

    def ping(self) -> None:
        pass

    def leave(self) -> None:
        """For Ray to start another, unless this is that one already."""
        if self._worker:
            os._exit(1)

    def call(self, method: str, *arguments: Any) -> tuple[Any, Exception | None]:
        """Errors are returned, so that they reach the driver as what they are, not wrapped by Ray."""
        try:
            with self._pulse.call(max(self._hang_minutes, START_MINUTES * (method in _STARTING))):
                if method != "start" and not self._worker:
                    raise Fault(self._name, f"its process on {self._node.name} was lost", "lost_worker")
                own: dict[str, Any] = {"start": self._start, "processes": self._processes}
                return (own.get(method) or getattr(self._worker, method))(*arguments), None
        except Exception as error:
            passed = self._explain(error, phase_of(method))
            passed.add_note(f"\nIn {self._name}, on {socket.gethostname()}:\n{traceback.format_exc()}")
            return None, passed

    def _explain(self, error: Exception, phase: str) -> Exception:
        place, devices = self._name, sys.modules.get("rlctl.engine.devices")
        if devices and not isinstance(error, RlctlError) and devices.is_out_of_memory(error):
            return out_of_memory(phase, error)
        if isinstance(error, RlctlError | OSError):
            return error
        if devices:
            if devices.is_device_fault(error):
                return Fault(
                    place, f"its device failed ({describe(error)[:300]})", "lost_worker", self._node.name
                )
            if devices.is_lost_peer(error):
                return Fault(place, f"it lost touch with the others ({describe(error)[:300]})", "lost_worker")
        return RlctlError(place, describe(error))
