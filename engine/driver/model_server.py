"""The driver's work in a run that serves its model: it loads the model, and answers on the endpoint."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.chat.messages import Tools
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.faults import OutOfMemory
from rlctl.engine.common.trajectory import Key, Messages, Request
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.endpoint.server import Endpoint
from rlctl.engine.models import files
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.engine.rollout.router import RolloutRouter
from rlctl.engine.rollout.served_backend import ServedBackend
from rlctl.engine.workers.interface import NativeWorker
from rlctl.engine.workers.run_workers import RunWorkers
from rlctl.errors import BadInput, RlctlError
from rlctl.run import checkpoints, events
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10.0  # for the requests in progress, when the run is preempted
_OOM_FIX = "Lower --context-tokens, or rollout.max_batch_size with --set."


class _WithoutToolDescriptions(Renderer):
    """The renderer of a model that has learned its tools, as with `episode.describe_tools = false`."""

    def text(self, messages: Messages, tools: Tools, **options: bool) -> str:
        return super().text(messages, None, **options)


class ModelServer:
    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        plan: Plan,
        workers: RunWorkers,
        recorder: Recorder,
        beat: Callable[[str], None],
    ) -> None:
        assert plan.serving
        self._folder, self._plan, self._serving = folder, plan, plan.serving
        self._workers, self._recorder, self._beat = workers, recorder, beat
        self._pause_request = folder.pause_request(attempt)
        scratch = folder.checkpoints / "partial-weights"
        self._router = RolloutRouter(workers, plan.recipe, plan, scratch, StepTimer(beat))
        tokenizer = files.load_tokenizer(folder.tokenizer, plan.model.trusted)
        kind = (
            _WithoutToolDescriptions
            if plan.recipe.tool and not plan.recipe.episode.describe_tools
            else Renderer
        )
        renderer = kind(tokenizer, plan.recipe, plan.model.stop_tokens, plan.rendered_at, plan.tool_format)
        self._backend = ServedBackend(renderer, self._router, plan.recipe, plan.longest_sequence)

    async def run(self, workers_started: Awaitable[object], announce: Callable[[], None]) -> events.Ended:
        """Serve until the daemon or SIGTERM asks for a pause. A worker's failure is raised."""
        try:
            await workers_started
            await self._load()
            return await self._serve(announce)
        except OutOfMemory as error:
            raise OutOfMemory(error.place, error.cause, _OOM_FIX) from error

    async def _load(self) -> None:
        plan, workers = self._plan, self._workers
        files.require_unchanged(plan.model)
        for index in range(len(self._serving.checkpoints)):
            if not await asyncio.to_thread(checkpoints.verify, self._folder.served_checkpoint(index)):
                raise RlctlError(self._serving.model, "the checkpoint is damaged", "Serve another step.")
        settings = await workers.trainers.call(0, NativeWorker.tune)
        # With nothing trained, a pool is a server on the devices of the trainers' group.
        reports = await workers.load_models(settings, self._folder.start, list(plan.recipe.pools))
        for line in reports[0].lines:
            self._recorder.log(line)
        # The first completion allocates the KV cache and compiles kernels, which no client should wait for.
        for replica in range(workers.pools.get("policy", workers.trainers).size):
            await self._router.sample(Request(Key(0, "warm-up", 0, prompt=replica), [0], 2, Sampling()))

    async def _serve(self, announce: Callable[[], None]) -> events.Ended:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        backend, port = self._backend, self._serving.port
        async with AsyncExitStack() as stack:
            try:
                endpoint = await stack.enter_async_context(Endpoint(self._serving.model, port=port))
            except OSError as error:
                raise BadInput(f"port {port}", str(error.strerror), "Choose another with --port.") from None
            stack.enter_context(endpoint.open_key(backend, key=self._folder.api_key.read_text()))
            self._recorder.log(f"serving {self._serving.model} at {endpoint.base_url}")
            announce()
            while not (terminated.is_set() or backend.failure or self._pause_request.exists()):
                if backend.is_idle:  # otherwise the workers' progress is the heartbeat, so that a hang shows
                    self._beat("sample")
                await asyncio.sleep(_POLL_SECONDS)
            await backend.close(0 if backend.failure else _GRACE_SECONDS)
        if backend.failure:
            raise backend.failure
        if terminated.is_set():
            return events.Ended("queued", "the driver got SIGTERM", cause="preempted")
        return events.Ended("paused", cause="requested")
