"""The Ray actor around a worker. It sets up the run's environment before torch is imported."""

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

from rlctl.engine.common.faults import Fault, out_of_memory
from rlctl.engine.workers.group import display_role, visible_devices
from rlctl.engine.workers.heartbeat import WorkerHeartbeat
from rlctl.engine.workers.interface import Teacher, Worker
from rlctl.engine.workers.rpc import Call, Method, P, Rpc
from rlctl.errors import RlctlError, describe
from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system import ray_logs
from rlctl.system.environment import Environment
from rlctl.system.node_environment import collective_defaults, on_this_node
from rlctl.system.processes import CLUSTER_TAG, START_MINUTES
from rlctl.system.resources import VISIBLE, Node
from rlctl.system.warm.libraries import without_collector

_KEPT_FROM_RAY = ("RAY_", "RLCTL_", *VISIBLE.values(), "SPT_NOENV")


def submit(actor: Any, method: Method[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
    """Begin a call of a method of `WorkerActor` through Ray's handle, and return the object reference."""
    return getattr(actor, method.__name__).remote(*args, **kwargs)


def _begin_teacher_call(name: str, replica: list[Any], call: Call) -> Callable[[], Any]:
    """Call from one worker straight to another, so that large results never pass through the driver.

    The ranks of a split teacher's `replica` compute together, and the last has the result and the lm_head.
    """
    actors = replica[-1:] if call.is_to(Teacher.lm_head) else replica
    references = [submit(actor, WorkerActor.execute, call) for actor in actors]

    def wait() -> Any:
        results = {}
        pending = references
        while pending:  # in the order of their arrival, since the peers of a failed rank may never answer
            (done,), pending = ray.wait(pending)
            try:
                results[done], error = ray.get(done)
            except ray.exceptions.RayError as death:
                raise Fault(name, f"it was lost ({describe(death)[:300]})", "lost_worker") from None
            if error:
                raise error
        return results[references[-1]]

    return wait


def _network_interface(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return "lo0" if sys.platform == "darwin" else "lo"


class WorkerActor:
    def __init__(
        self, folder: RunFolder, attempt: int, role: str, rank: int, node: Node, hang_minutes: float
    ) -> None:
        self._folder, self._attempt, self._role, self._rank, self._node = folder, attempt, role, rank, node
        self._name = f"{display_role(role)} {rank}"
        self._file_stem = f"{display_role(role)}-{rank}"
        self._hang_minutes = hang_minutes
        self._heartbeat = WorkerHeartbeat(folder.attempt(attempt), self._file_stem, hang_minutes)
        self._worker: Worker | None = None
        """None until `start`, which includes the process that Ray starts in place of a lost one."""

    @Rpc(starting=True)
    def start(self, teachers: dict[str, list[Any]]) -> list[events.Worker]:
        """Build the worker, and return `processes`. `teachers` has the actors of the pools that score."""
        path = self._folder.output(self._attempt, self._file_stem)
        output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for stream in (1, 2):
            os.dup2(output, stream)
        if CLUSTER_TAG in os.environ:  # rlctl started this node's Ray, and no daemon may run here
            ray_logs.prune(Path(os.environ["RAY_TMPDIR"]))
        plan = Plan.read(self._folder.plan)
        self._set_environment(multi_node=plan.demand.nodes > 1)

        with without_collector():
            from transformers.utils.logging import disable_progress_bar

            from rlctl.engine.workers.roles import open_role

        disable_progress_bar()
        remote = {}
        for name, actors in teachers.items():
            width = plan.recipe.ranks_per_replica(name)
            replicas = [actors[first : first + width] for first in range(0, len(actors), width)]
            remote[name] = [partial(_begin_teacher_call, name, replica) for replica in replicas]
        self._worker = open_role(plan, self._role, self._rank, self._folder, self._attempt, remote)
        self._accelerator = plan.recipe.resources.accelerator
        return self.processes()

    def _set_environment(self, *, multi_node: bool) -> None:
        interface = _network_interface(self._node.address if multi_node else "127.0.0.1")
        from_ray = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_FROM_RAY)}
        if npus := from_ray.get(VISIBLE["npu"]):
            from_ray[VISIBLE["npu"]] = visible_devices(npus.split(","))
        # Read from a file, because Ray writes a runtime environment to its logs, secrets and all.
        variables = on_this_node(Environment.read(self._folder.environment)).with_secrets()
        os.environ.clear()
        os.environ.update(collective_defaults(interface, multi_node=multi_node) | variables | from_ray)

    @Rpc()
    def processes(self) -> list[events.Worker]:
        """List this process, and then its server's if it has a server."""
        devices = os.environ.get(VISIBLE.get(self._accelerator, ""), "")
        pids = {display_role(self._role): os.getpid(), **getattr(self._worker, "server_pids", {})}
        return [events.Worker(role, self._node.name, pid, self._rank, devices) for role, pid in pids.items()]

    def ping(self) -> None:
        pass

    def exit_for_restart(self) -> None:
        """Exit so that Ray starts a new process, unless this process is the new one already."""
        if self._worker:
            os._exit(1)

    def execute(self, call: Call) -> tuple[Any, Exception | None]:
        """Run a call. An error is returned, so that it reaches the driver as it is, not wrapped by Ray."""
        minutes = max(self._hang_minutes, START_MINUTES) if call.rpc.starting else self._hang_minutes
        try:
            with self._heartbeat.during_call(minutes):
                if self._worker:
                    return call.run([self._worker, *self._worker.parts, self]), None
                if not call.is_to(WorkerActor.start):
                    raise Fault(self._name, f"its process on {self._node.name} was lost", "lost_worker")
                return call.run([self]), None
        except Exception as error:
            explained = self._explain(error, call.rpc.phase)
            explained.add_note(f"\nIn {self._name}, on {socket.gethostname()}:\n{traceback.format_exc()}")
            return None, explained

    def _explain(self, error: Exception, phase: str) -> Exception:
        """Turn a library's error into an OOM, a fault of the machine, or an error of the run."""
        devices = sys.modules.get("rlctl.engine.devices")  # None if the error came before torch was imported
        if devices and not isinstance(error, RlctlError) and devices.is_out_of_memory(error):
            return out_of_memory(phase, error)
        if isinstance(error, RlctlError | OSError):
            return error
        detail = describe(error)[:300]
        if devices and devices.is_device_fault(error):
            return Fault(self._name, f"its device failed ({detail})", "lost_worker", self._node.name)
        if devices and devices.is_lost_peer(error):
            return Fault(self._name, f"it lost touch with the others ({detail})", "lost_worker")
        return RlctlError(self._name, describe(error))
