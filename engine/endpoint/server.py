"""The HTTP server: its routes and its API keys, each of which names a backend."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from aiohttp import web

from rlctl.engine.endpoint.body import MAX_BODY_BYTES, read_json
from rlctl.engine.endpoint.call import Call, error_response, json_response
from rlctl.engine.endpoint.chat_reply import ChatReply
from rlctl.engine.endpoint.chat_request import read_chat_request
from rlctl.engine.endpoint.responses_reply import ResponsesReply
from rlctl.engine.endpoint.responses_request import read_responses_request
from rlctl.engine.endpoint.responses_store import ResponseStore
from rlctl.engine.endpoint.types import ApiError, ChatBackend

_HOST = "127.0.0.1"
_BACKLOG = 4096
# Closing an idle connection races with the client's next request on it, so the client is left to close it.
_KEEPALIVE_SECONDS = 365 * 24 * 3600.0
_SHUTDOWN_SECONDS = 1.0


@dataclass
class _Key:
    backend: ChatBackend
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    responses: ResponseStore = field(default_factory=ResponseStore)
    has_ended: bool = False

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            for task in self.calls:
                task.cancel()


_Route = Callable[[Call, _Key], Awaitable[web.StreamResponse]]


class Endpoint:
    """Serves OpenAI's API on loopback. Entering raises OSError if `port` is taken; 0 picks a free port."""

    def __init__(self, model_name: str, port: int = 0) -> None:
        self.model = model_name
        self._port = port
        self._created = int(time.time())
        self._keys: dict[str, _Key] = {}

    @property
    def base_url(self) -> str:
        return f"http://{_HOST}:{self._port}/v1"

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        for method, path, route in (
            ("POST", "/v1/chat/completions", self._chat_completion),
            ("POST", "/v1/responses", self._response),
            ("GET", "/v1/models", self._list_models),
            ("GET", "/v1/models/{name:.+}", self._get_model),
            ("*", "/{path:(?s:.*)}", _no_route),
        ):
            app.router.add_route(method, path, partial(self._handle, route))
        self._runner = web.AppRunner(
            app,
            access_log=None,
            # aiohttp logs a traceback for each connection that does not speak HTTP.
            logger=logging.Logger(__name__, logging.CRITICAL),
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=_KEEPALIVE_SECONDS,
            shutdown_timeout=_SHUTDOWN_SECONDS,
        )
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, _HOST, self._port, backlog=_BACKLOG).start()
        except BaseException:
            await self._runner.cleanup()
            raise
        self._port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for key in self._keys.values():
            key.end()
        await self._runner.cleanup()

    @contextmanager
    def open_key(self, backend: ChatBackend, key: str | None = None) -> Iterator[str]:
        """Serve `backend` under an API key, random by default. On exit, the key's calls are cancelled."""
        key = key or f"sk-rlctl-{secrets.token_hex(24)}"
        if key in self._keys:
            raise ValueError("This API key is already open.")
        self._keys[key] = _Key(backend)
        try:
            yield key
        finally:
            self._keys.pop(key).end()

    async def _handle(self, route: _Route, http: web.Request) -> web.StreamResponse:
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        key = self._keys.get(token.strip()) if scheme.lower() == "bearer" else None
        if key is None or key.has_ended:
            return error_response(_invalid_key())
        call = Call(http)
        task = asyncio.current_task()
        assert task is not None
        key.calls.add(task)
        try:
            return await route(call, key)
        except asyncio.CancelledError as cancelled:
            if key.has_ended:
                task.uncancel()
            if task.cancelling():  # The client has disconnected.
                raise
            error = _invalid_key() if key.has_ended else _server_error(cancelled)
        except ApiError as refusal:
            error = refusal
        except Exception as failure:
            if http.transport is None or http.transport.is_closing():
                raise
            error = _server_error(failure)
        finally:
            key.calls.discard(task)
        if not key.has_ended:
            key.backend.note_refusal(error)
        return await call.fail(error)

    async def _chat_completion(self, call: Call, key: _Key) -> web.StreamResponse:
        request, options = read_chat_request(await read_json(call.http), call.is_retry)
        return await call.complete(key.backend, request, ChatReply(self.model, options.include_usage))

    async def _response(self, call: Call, key: _Key) -> web.StreamResponse:
        request = read_responses_request(await read_json(call.http), call.is_retry, key.responses)
        return await call.complete(
            key.backend, request.chat, ResponsesReply(self.model, request, key.responses)
        )

    async def _list_models(self, call: Call, key: _Key) -> web.StreamResponse:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def _get_model(self, call: Call, key: _Key) -> web.StreamResponse:
        return json_response(self._model_card())

    def _model_card(self) -> dict[str, Any]:
        return {"id": self.model, "object": "model", "created": self._created, "owned_by": "rlctl"}


async def _no_route(call: Call, key: _Key) -> web.StreamResponse:
    path = call.http.path
    is_served = path in ("/v1/chat/completions", "/v1/responses", "/v1/models") or path.startswith(
        "/v1/models/"
    )
    raise ApiError(
        f"{call.http.method} {path[:200]!a} is not served. "
        "Use POST /v1/chat/completions, POST /v1/responses or GET /v1/models.",
        code="method_not_allowed" if is_served else "unknown_url",
        status=405 if is_served else 404,
    )


def _invalid_key() -> ApiError:
    return ApiError(
        "The API key is incorrect, or it has ended. Send the key that rlctl gave as a bearer token.",
        code="invalid_api_key",
        status=401,
    )


def _server_error(failure: BaseException) -> ApiError:
    return ApiError(f"The model failed: {type(failure).__name__}: {failure}", code="server_error", status=500)
