"""Watches an episode's calls to the model, to tell an agent that hangs from an agent that waits."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from rlctl.engine.endpoint.types import ApiError, ChatBackend, ChatRequest, ChatResult
from rlctl.system import liveness


class CallWatch:
    """A `ChatBackend` that passes each call on, and counts the time in which no call is in progress.

    A result restarts the count. A refused call does not, or an agent that retries for ever would never end.
    The counted time is bounded, and so is progress for the run's heartbeat.
    """

    def __init__(self, backend: ChatBackend, timeout_seconds: float) -> None:
        self._backend = backend
        self._timeout_seconds = self._seconds_left = timeout_seconds
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._bounded_wait = contextlib.ExitStack()
        self._calls_in_progress = 0
        self.first_call = asyncio.Event()
        self.timed_out: asyncio.Future[None] = self._loop.create_future()
        self.has_result = False
        self.last_refusal: ApiError | None = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self._start_timer()
        try:
            yield
        finally:
            self._stop_timer()
            self.timed_out.cancel()

    async def complete(self, request: ChatRequest) -> AsyncIterator[ChatResult]:
        self.first_call.set()
        results = self._backend.complete(request)
        try:
            while result := await self._next(results):
                yield result
        finally:
            if isinstance(results, AsyncGenerator):
                await results.aclose()

    def note_refusal(self, error: ApiError) -> None:
        self.last_refusal = error
        self._backend.note_refusal(error)

    async def _next(self, results: AsyncIterator[ChatResult]) -> ChatResult | None:
        self._calls_in_progress += 1
        self._stop_timer()
        try:
            result = await anext(results, None)
            self.has_result = True
            self._seconds_left = self._timeout_seconds
            return result
        finally:
            self._calls_in_progress -= 1
            self._start_timer()

    def _start_timer(self) -> None:
        if not (self._calls_in_progress or self._timer or self.timed_out.done()):
            self._timer = self._loop.call_later(self._seconds_left, self.timed_out.set_result, None)
            self._bounded_wait.enter_context(liveness.bounded_wait())

    def _stop_timer(self) -> None:
        if self._timer:
            self._seconds_left = self._timer.when() - self._loop.time()
            self._timer.cancel()
            self._timer = None
            self._bounded_wait.close()
