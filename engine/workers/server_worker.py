"""The worker whose model is in a vLLM or SGLang server."""

import asyncio
import os
from collections.abc import Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.chunks import sample_in_chunks
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Completion, DraftCounts, Finish, Floats, Key, Request, Trajectory
from rlctl.engine.inference.servers import top_tokens
from rlctl.engine.inference.servers.backend import ScoredToken
from rlctl.engine.inference.servers.config import server_config
from rlctl.engine.inference.stop_strings import StopStrings
from rlctl.engine.inference.weight_buckets import Bucket
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.models.teacher_outputs import PADDING_LOGPROB
from rlctl.engine.profiling.phases import phase
from rlctl.engine.workers.interface import LoadReport, RolloutWorker, Teacher
from rlctl.engine.workers.rpc import R, Rpc
from rlctl.errors import RlctlError
from rlctl.run.plan import Plan
from rlctl.system.liveness import note_progress
from rlctl.system.resources import VISIBLE

_SLICE_SECONDS = 0.1  # how long finished completions, and new requests, may wait


def _chunk_tokens(done: int) -> int:
    """Past 256 tokens, at most an eighth more are sampled than a completion keeps."""
    return max(32, done // 8)


class ServerWorker(RolloutWorker, Teacher):
    def __init__(self, plan: Plan, pool: str, log: Path) -> None:
        self._plan, self._pool, self._log = plan, pool, log
        self._stop_strings = StopStrings(plan.model)
        self._loop = asyncio.new_event_loop()
        self._waiting: dict[int, Request] = {}
        self._running: dict[int, asyncio.Task[Completion]] = {}
        self._weight_version: str | None = None
        self._is_updating = self._is_interrupting = False
        self._asleep: list[str] = []
        """What the server has moved off its devices. The last entry is woken first."""
        self._draft_counts = DraftCounts(0, 0)
        self.server_pids: dict[str, int] = {}

    @Rpc(setup=True, stateless=True)
    def use_devices(self, devices: str) -> None:
        """Name the trainers' devices on which a colocated server is to start."""
        variable = VISIBLE.get(self._plan.recipe.resources.accelerator)
        if variable:
            os.environ[variable] = devices

    def load_models(self, settings: MemorySettings, start: Path | None = None) -> LoadReport:
        """Start the server on the starting model's files. Any other weights come by weight sync."""
        from rlctl.engine.inference.servers.server import start_server  # only a server's worker needs aiohttp

        configure = partial(server_config, self._plan, self._plan.recipe, self._pool)
        self._server = self._loop.run_until_complete(start_server(configure, self._log))
        self._backend, self._config = self._server.backend, self._server.backend.config
        self.server_pids = {self._server.name: self._server.pid}
        self.set_memory_settings(settings)
        if not self._config.settings.devices_per_node:
            self.sleep()
        return LoadReport([], exact=False)

    def set_memory_settings(self, settings: MemorySettings) -> None:
        self._batch_size = settings.batch_size

    def shut_down(self) -> None:
        self._loop.run_until_complete(self._server.shut_down())

    def _run(self, work: Coroutine[Any, Any, R]) -> R:
        return self._loop.run_until_complete(self._server.supervise(work))

    def sample(
        self,
        requests: dict[int, Request],
        cancelled: list[int],
        model: str = "policy",
        ended: Sequence[Key] = (),
        interrupt: bool = False,
    ) -> dict[int, Completion]:
        self._waiting |= requests
        for id in cancelled:
            self._waiting.pop(id, None)
            if id in self._running:
                self._running.pop(id).cancel()  # both engines abort a request whose connection closes
        if interrupt:
            return self._run(self._interrupt())
        while self._waiting and len(self._running) < self._batch_size:
            id = next(iter(self._waiting))
            self._running[id] = self._loop.create_task(self._complete(self._waiting.pop(id)))
        return self._run(self._collect_finished())

    async def _collect_finished(self) -> dict[int, Completion]:
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_SLICE_SECONDS)
        finished = [id for id, task in self._running.items() if task.done()]
        return {id: self._running.pop(id).result() for id in finished}

    async def _interrupt(self) -> dict[int, Completion]:
        """The abort is repeated, since a request may still have been on its way to the server."""
        self._is_interrupting = True
        completions = {id: Completion.not_begun() for id in self._waiting}
        self._waiting.clear()
        while self._is_interrupting:
            await self._backend.abort_all()
            completions |= await self._collect_finished()
            self._is_interrupting = bool(self._running)
        return dict(sorted(completions.items()))

    async def _complete(self, request: Request) -> Completion:
        """A server has no tokenizer, so stop strings are searched for between the chunks of a completion."""
        if not request.stop:
            return await self._sample_whole(request.continuation)
        searched = len(request.resumed)
        async for completion in sample_in_chunks(self._sample_whole, request.continuation, _chunk_tokens):
            tokens = request.resumed + completion.tokens
            if end := self._stop_strings.find_end(request.stop, tokens, searched):
                return completion.stopped_at(end - len(request.resumed))
            searched = len(tokens)
        return completion

    async def _sample_whole(self, request: Request) -> Completion:
        if self._is_interrupting:
            return Completion.not_begun()
        tokens, logprobs, prefilled, versions = await self._backend.sample(request)
        if self._is_interrupting:
            if not tokens:
                return Completion.not_begun()
            # In an aborted request's last step, SGLang may accept drafts past the completion's end.
            stops = (end for end, token in enumerate(tokens, 1) if token in self._config.stop_tokens)
            length = min(next(stops, len(tokens)), request.max_tokens)
            tokens, logprobs = tokens[:length], logprobs[:length]
        finish: Finish = "length" if len(tokens) == request.max_tokens else "interrupted"
        if tokens and tokens[-1] in self._config.stop_tokens:
            finish = "stop"
        if len(tokens) != len(logprobs) or (finish == "interrupted" and not self._is_interrupting):
            cause = (
                f"it ended a completion at {len(tokens)} of {request.max_tokens} tokens, with no stop token"
            )
            raise RlctlError(self._server.name, cause, "Its KV cache may be too small: raise memory_share.")
        expected = self._weight_version
        if expected and versions != {expected}:
            cause = f"a completion came from the weights {sorted(versions)}, and it was given {expected!r}"
            raise RlctlError(self._server.name, cause)
        values = np.array(logprobs, np.float32)
        # A server returns no entropy. The negative log-probability is an unbiased estimate of it.
        return Completion(tokens, values, -values, finish, prefilled)

    def _score_sampled(self, trajectories: Sequence[Trajectory], top_k: int) -> list[list[ScoredToken]]:
        last_token = self._plan.scorers[self._pool].shape.vocabulary - 1
        slots = asyncio.Semaphore(self._batch_size)

        async def score(trajectory: Trajectory) -> list[ScoredToken]:
            tokens = trajectory.prompt + [min(token, last_token) for token in trajectory.response]
            async with slots:
                positions = await self._backend.score(tokens, len(trajectory.prompt), top_k)
            note_progress()
            return [
                scored if token < self._plan.real_tokens else scored._replace(logprob=PADDING_LOGPROB)
                for scored, token, sampled in zip(
                    positions, trajectory.response, trajectory.sampled, strict=True
                )
                if sampled
            ]

        return self._run(gather_or_cancel(score(trajectory) for trajectory in trajectories))

    def score(self, trajectories: Sequence[Trajectory], model: str, sampling: Sampling) -> list[Floats]:
        assert sampling == Sampling()
        rows = self._score_sampled(trajectories, top_k=0)
        return [np.array([scored.logprob for scored in row], np.float32) for row in rows]

    def hidden_states(self, trajectories: Sequence[Trajectory], model: str) -> Tensor:
        rows = self._score_sampled(trajectories, self._config.top_k)
        return top_tokens.pack([scored for row in rows for scored in row], self._config.top_k + 1)

    def lm_head(self, model: str) -> top_tokens.TopTokensHead:
        return top_tokens.TopTokensHead()

    def fingerprint(self, model: str) -> str:
        """Identify a teacher. The policy's fingerprint comes from the trainers."""
        settings = self._config.settings
        return repr([self._plan.scorers[model].fingerprint, settings.engine, settings.engine_args])

    @Rpc("sampling", stateless=True)
    def sleep(self) -> None:
        """Free the devices for the trainers."""
        if not self._asleep:
            self.sample({}, [*self._waiting, *self._running])  # these are calls that their agents abandoned
            self._run(self._backend.sleep())
            self._asleep = ["kv_cache", "weights"]

    @Rpc("sampling")
    def wake(self, *, weights_only: bool = False) -> None:
        while self._asleep and (self._asleep[-1] == "weights" or not weights_only):
            self._run(self._backend.wake(weights=self._asleep.pop() == "weights"))

    @Rpc("weight sync")
    @phase("weight sync")
    def begin_weight_update(self) -> None:
        self.wake(weights_only=True)  # the trainer needs the KV cache's memory until the sync is over
        if self._is_updating:  # the loss of another replica broke the last sync off
            self.end_weight_update("broken-off")
        self._run(self._backend.begin_weight_update())
        self._is_updating = True

    @phase("weight sync")
    def load_bucket(self, bucket: Bucket) -> None:
        assert bucket.path
        self._run(self._backend.load_bucket(bucket.path))

    @Rpc("weight sync")
    @phase("weight sync")
    def end_weight_update(self, version: str) -> None:
        self._run(self._backend.end_weight_update(version))
        self._weight_version = version
        self._is_updating = False

    @Rpc("weight sync")
    @phase("weight sync")
    def update_weights_from_disk(self, folder: Path, version: str) -> None:
        self.wake(weights_only=True)
        self._run(self._backend.update_weights_from_disk(folder, version))
        self._weight_version = version

    @Rpc(stateless=True)
    def take_draft_counts(self) -> DraftCounts:
        """Return the counts of speculative decoding since the last call."""
        before = self._draft_counts
        now = self._draft_counts = self._run(self._backend.draft_counts())
        return DraftCounts(now.drafted - before.drafted, now.accepted - before.accepted)
