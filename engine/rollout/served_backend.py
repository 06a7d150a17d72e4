"""The model behind the key of `rlctl serve`. Each request stands alone, and nothing is recorded."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.trajectory import Completion, Key, Request, keyed_bits
from rlctl.engine.endpoint.types import ApiError, ChatMessage, ChatRequest, ChatResult
from rlctl.engine.rollout.agents.chat_model import ChatModel
from rlctl.engine.rollout.router import RolloutRouter

_POLL_SECONDS = 0.05


def _unavailable() -> ApiError:
    return ApiError("The model has stopped, and is not ready again yet. Try again later.", status=503)


class ServedBackend:
    def __init__(
        self, renderer: Renderer, router: RolloutRouter, recipe: Recipe, context_tokens: int
    ) -> None:
        self._router, self._recipe = router, recipe
        self._model = ChatModel(renderer, self._sample, context_tokens, context_tokens)
        self._requests = 0
        self._sampling: set[asyncio.Task[Completion]] = set()
        self._is_closing = self._is_closed = False
        self.failure: Exception | None = None
        """The first failure of a worker, which ends the attempt."""

    @property
    def is_idle(self) -> bool:
        return not self._sampling

    async def complete(self, request: ChatRequest) -> AsyncIterator[ChatResult]:
        if self._is_closing:
            raise _unavailable()
        system = self._recipe.data.system
        if system is not None and request.messages[0].role != "system":
            request = replace(request, messages=[ChatMessage("system", system), *request.messages])
        sampling = self._recipe.rollout.sampling
        if request.temperature is not None:
            sampling = sampling._replace(temperature=request.temperature)
        if request.top_p is not None:
            sampling = sampling._replace(top_p=request.top_p)
        template = Request(_key(request), [], 0, sampling)
        self._requests += 1
        try:
            async for result in self._model.complete(request, template):
                yield result
        finally:
            self._requests -= 1
            self._router.end_episode(template)

    def note_refusal(self, error: ApiError) -> None:
        """The client has the error, and a served model keeps no record of its requests."""

    async def close(self, grace_seconds: float) -> None:
        """Refuse new requests. Those that do not finish in time get a status that clients retry."""
        self._is_closing = True
        await self._wait_for_requests(grace_seconds)
        self._is_closed = True
        for task in self._sampling:
            task.cancel()
        await self._wait_for_requests(1.0)

    async def _wait_for_requests(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._requests:
                    await asyncio.sleep(_POLL_SECONDS)

    async def _sample(self, request: Request) -> Completion:
        if self._is_closed:
            raise _unavailable()
        task = asyncio.create_task(self._router.sample(request))
        self._sampling.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if not self._is_closed:  # the client has disconnected
                raise
        except Exception as error:
            self.failure = self.failure or error
        finally:
            self._sampling.discard(task)
        raise _unavailable()


def _key(request: ChatRequest) -> Key:
    """Key a request's randomness by its seed and its content. A sampler takes equal keys for one group."""
    seed = secrets.randbits(63) if request.seed is None else request.seed
    content = keyed_bits(1, seed, request.messages, request.tools)
    return Key(seed, "serve", 0, prompt=int(content[0]) % 2**31)
