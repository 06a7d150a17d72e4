"""Workers as Ray actors. They belong to the driver's Ray job, and end with it."""

import logging
import os
import shlex
import socket
import sys
import traceback
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlctl import events
from rlctl.engine.group import together
from rlctl.environment import STARTUP, Environment
from rlctl.errors import RlctlError, describe
from rlctl.paths import RunFolder
from rlctl.plan import Plan
from rlctl.processes import ATTEMPT_TAG

_KEPT_FROM_RAY = ("RAY_", "RLCTL_", "CUDA_VISIBLE_DEVICES", "SPT_NOENV")


class _Host:
    """Sets up the run's environment before torch is imported, and then passes calls to a `Worker`."""

    def __init__(self, folder: RunFolder, attempt: int, rank: int) -> None:
        self._folder, self._attempt, self._rank = folder, attempt, rank
        self._worker: Any = None

    def _start(self) -> events.Worker:
        output = os.open(
            self._folder.output(self._attempt, f"trainer-{self._rank}"),
            os.O_WRONLY | os.O_CREAT | os.O_APPEND,
            0o600,
        )
        for stream in (1, 2):
            os.dup2(output, stream)
        kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_FROM_RAY)}
        os.environ.clear()
        # Read from a file, because Ray writes a runtime environment to its logs, secrets and all.
        os.environ.update(Environment.read(self._folder.environment).whole() | kept)

        from transformers.utils.logging import disable_progress_bar

        from rlctl.engine.worker import Worker

        disable_progress_bar()
        meeting_point = self._folder.attempt(self._attempt) / "ranks"
        self._worker = Worker(Plan.read(self._folder.plan), self._rank, meeting_point)
        return events.Worker("trainer", socket.gethostname(), os.getpid(), self._rank)

    def call(self, method: str, *arguments: Any) -> tuple[Any, Exception | None]:
        """Errors are returned, so that they reach the driver as what they are, not wrapped by Ray."""
        try:
            if method == "start":
                return self._start(), None
            return getattr(self._worker, method)(*arguments), None
        except Exception as error:
            known = isinstance(error, RlctlError | OSError)
            passed = error if known else RlctlError(f"trainer {self._rank}", describe(error))
            passed.add_note(f"\nIn trainer {self._rank}:\n{traceback.format_exc()}")
            return None, passed


class RayGroup:
    def __init__(self, folder: RunFolder, attempt: int, plan: Plan) -> None:
        """Ask for all devices at once, and start a worker on each. Does not wait for them."""
        self.size: int = plan.recipe["resources"]["devices_per_node"]
        cpus, gpus = plan.demand.cpus // self.size, plan.demand.gpus // self.size
        # Also those that are empty here, or the worker would keep what Ray was started with.
        variables = {name: os.environ.get(name, "") for name in (*STARTUP, ATTEMPT_TAG)}
        ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False, logging_level=logging.ERROR)
        placement = placement_group([{"CPU": cpus, "GPU": gpus}] * self.size, strategy="STRICT_PACK")
        host: Any = ray.remote(_Host)
        self._actors = [
            host.options(
                num_cpus=cpus,
                num_gpus=gpus,
                runtime_env={"env_vars": variables, "py_executable": shlex.quote(sys.executable)},
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, rank),
            ).remote(folder, attempt, rank)
            for rank in range(self.size)
        ]
        self._starting = [actor.call.remote("start") for actor in self._actors]

    async def started(self) -> list[events.Worker]:
        return await together(self._result(rank, call) for rank, call in enumerate(self._starting))

    async def call(self, rank: int, method: str, *arguments: Any) -> Any:
        return await self._result(rank, self._actors[rank].call.remote(method, *arguments))

    async def _result(self, rank: int, call: Any) -> Any:
        try:
            result, error = await call
        except ray.exceptions.RayError as death:
            raise RlctlError(
                f"trainer {rank}",
                f"its process was lost ({' '.join(str(death).split())[-600:]})",
                "See `rlctl logs`. `rlctl resume` goes on from the last checkpoint.",
            ) from None
        if error:
            raise error
        return result
