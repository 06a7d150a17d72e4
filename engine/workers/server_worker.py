"""A worker whose model is in a server. To the driver and the trainers, it is a station like any other."""

import asyncio
import os
from collections.abc import Coroutine, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Completion, Floats, Key, Request, Trajectory
from rlctl.engine.inference.servers import launches, top_tokens
from rlctl.engine.inference.servers.backend import Scored
from rlctl.engine.inference.servers.server import Server
from rlctl.engine.inference.weight_buckets import Bucket
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.models.teacher_outputs import UNREAL
from rlctl.engine.profiling.phases import phase
from rlctl.errors import RlctlError
from rlctl.run.plan import Plan
from rlctl.system.liveness import note_progress
from rlctl.system.resources import VISIBLE

T = TypeVar("T")
_SLICE_SECONDS = 0.1  # how long finished replies, and new requests, may wait


class ServerWorker:
    def __init__(self, plan: Plan, pool: str, log: Path) -> None:
        self._plan, self._recipe, self._pool, self._log = plan, plan.recipe, pool, log
        self._variables = launches.variables(plan, self._recipe, pool)
        self._loop = asyncio.new_event_loop()
        self._waiting: dict[int, Request] = {}
        self._running: dict[int, asyncio.Task[Completion]] = {}
        self._label: str | None = None
        self._is_open = False
        self._asleep: list[str] = []
        self._guesses = 0, 0
        self.server_pids: dict[str, int] = {}

    def borrow(self, devices: str) -> None:
        """Those of the trainers that it takes turns with."""
        if name := VISIBLE.get(self._recipe.resources.accelerator):
            os.environ[name] = devices

    def load_models(self, tuning: MemorySettings, start: Path | None = None) -> None:
        """The starting model's files. Any other weights come from the trainers."""

        async def begin() -> Server:
            launch_in = partial(launches.describe, self._plan, self._recipe, self._pool)
            while not await (server := Server(launch_in, self._variables, self._log)).started():
                pass
            return server

        self._server = self._loop.run_until_complete(begin())
        self._dialect, self.server_pids = self._server.dialect, {self._server.name: self._server.pid}
        self._launch, self._batch_size = self._dialect.launch, tuning.batch_size
        if not self._launch.settings.devices_per_node:
            self.sleep()

    def retune(self, tuning: MemorySettings) -> None:
        self._batch_size = tuning.batch_size

    def end(self) -> None:
        self._loop.run_until_complete(self._server.end())

    def _do(self, work: Coroutine[Any, Any, T]) -> T:
        return self._loop.run_until_complete(self._server.watching(work))

    def sample(
        self,
        requests: dict[int, Request],
        cancelled: list[int],
        model: str = "policy",
        ended: Sequence[Key] = (),
    ) -> dict[int, Completion]:
        """Take in news, wait for a moment, and return the replies that ended."""
        self._waiting |= requests
        for id in cancelled:
            self._waiting.pop(id, None)
            if task := self._running.pop(id, None):
                task.cancel()  # both kinds drop a request whose connection closes
        for id in [*islice(self._waiting, max(0, self._batch_size - len(self._running)))]:
            self._running[id] = self._loop.create_task(self._reply(self._waiting.pop(id)))
        return self._do(self._ended())

    async def _ended(self) -> dict[int, Completion]:
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_SLICE_SECONDS)
        return {id: self._running.pop(id).result() for id, task in [*self._running.items()] if task.done()}

    async def _reply(self, request: Request) -> Completion:
        tokens, logprobs, prefilled, labels = await self._dialect.sample(request)
        stopped = bool(tokens) and tokens[-1] in self._launch.stop_tokens
        if len(tokens) != len(logprobs) or (not stopped and len(tokens) != request.max_tokens):
            cause = f"it ended a reply at {len(tokens)} of {request.max_tokens} tokens, with no stop token"
            raise RlctlError(self._server.name, cause, "Its cache may be too small: raise memory_share.")
        if self._label and labels != {self._label}:
            cause = f"a reply came from the weights {sorted(labels)}, and it was given {self._label!r}"
            raise RlctlError(self._server.name, cause)
        values = np.array(logprobs, np.float32)
        # It gives no entropy. A token's surprise has that as its mean.
        return Completion(tokens, values, -values, "stop" if stopped else "length", prefilled)

    def _scored(self, trajectories: Sequence[Trajectory], top_k: int) -> list[list[Scored]]:
        last, room = self._plan.scorers[self._pool].shape.vocabulary - 1, asyncio.Semaphore(self._batch_size)

        async def of(one: Trajectory) -> list[Scored]:
            tokens = one.prompt + [min(token, last) for token in one.response]
            async with room:
                found = await self._dialect.score(tokens, len(one.prompt), top_k)
            note_progress()
            return [
                each if token < self._plan.real_tokens else each._replace(logprob=UNREAL)
                for each, token, sampled in zip(found, one.response, one.sampled, strict=True)
                if sampled
            ]

        return self._do(gather_or_cancel(map(of, trajectories)))

    def score(self, trajectories: Sequence[Trajectory], model: str, temperature: float) -> list[Floats]:
        """A teacher's log-probabilities for the sampled tokens."""
        assert temperature == 1
        return [np.array([one.logprob for one in row], np.float32) for row in self._scored(trajectories, 0)]

    def states(self, trajectories: Sequence[Trajectory], model: str) -> Tensor:
        top_k = self._launch.top_k
        return top_tokens.pack([one for row in self._scored(trajectories, top_k) for one in row], top_k + 1)

    def head(self, model: str) -> top_tokens.Spread:
        return top_tokens.Spread()

    def fingerprint(self, model: str) -> str:
        """A teacher's."""
        settings = self._launch.settings
        return repr([self._plan.scorers[model].fingerprint, settings.engine, settings.engine_args])

    def take_peak_memory(self) -> int:
        """A server takes its share from the start."""
        return 0

    def sleep(self) -> None:
        if not self._asleep:
            self._do(self._dialect.sleep())
            self._asleep = ["cache", "weights"]

    def wake(self, keep: int = 0) -> None:
        while len(self._asleep) > keep:
            self._do(self._dialect.wake(weights=self._asleep.pop() == "weights"))

    @phase("weight sync")
    def open(self) -> None:
        """It may be open still, if the loss of another replica broke the last handover off."""
        self.wake(keep=1)  # the cache's memory is the trainer's until it has handed over
        if self._is_open:
            self.close("broken-off")
        self._do(self._dialect.open())
        self._is_open = True

    @phase("weight sync")
    def take(self, bucket: Bucket) -> None:
        assert bucket.path
        self._do(self._dialect.take(bucket.path))

    @phase("weight sync")
    def close(self, label: str) -> None:
        self._do(self._dialect.close(label))
        self._label, self._is_open = label, False

    @phase("weight sync")
    def reload(self, folder: Path, label: str) -> None:
        self.wake(keep=1)
        self._do(self._dialect.reload(folder, label))
        self._label = label

    def take_guesses(self) -> tuple[int, int]:
        """Tokens guessed ahead since the last call, and those accepted."""
        (guessed, accepted), self._guesses = self._guesses, self._do(self._dialect.guesses())
        return self._guesses[0] - guessed, self._guesses[1] - accepted
