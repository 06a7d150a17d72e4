"""The transport of an OpenEnv server: its schema over HTTP, and a WebSocket for each session.

The `openenv` package is not used, since it cannot be installed beside version 2 of `mcp`.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from rlctl.engine.rollout.tools.servers import ServerFailure

_MAX_MESSAGE_BYTES = 2**26
_UNWRITABLE = "Unable to serialize unknown type"


class Unavailable(ServerFailure):
    """The server cannot be reached, has closed the connection, or has no room for another session."""


class ErrorResponse(ServerFailure):
    """The server answered a message with an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.errors: list[dict[str, Any]] = data.get("errors") or []
        self.is_failed_validator = data.get("code") == "SESSION_ERROR" and _UNWRITABLE in str(
            data.get("message")
        )
        """A validator's own exception is more than the server can write as JSON, so it ends the session."""
        faults = "".join(f"; {error.get('loc')}: {error.get('msg')}" for error in self.errors)
        super().__init__(f"the server answered {data.get('code')}: {data.get('message')}{faults}"[:2000])


def _http(headers: dict[str, str]) -> aiohttp.ClientSession:
    async def send(
        request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Add the key, and treat a redirect as a failure, since it leads where the user did not name."""
        request.headers.update(headers)
        try:
            response = await handler(request)
        except aiohttp.ClientConnectionError as error:
            raise Unavailable(f"no connection to the server ({error})") from None
        if response.status >= 300:
            response.close()
            raise ServerFailure(
                f"the server answered {response.status} {response.reason} for {request.url.path}"
            )
        return response

    return aiohttp.ClientSession(middlewares=[send], trust_env=True, timeout=aiohttp.ClientTimeout())


async def action_schema(url: str, headers: dict[str, str]) -> dict[str, Any]:
    async with _http(headers) as http, http.get(f"{url.rstrip('/')}/schema") as response:
        body = await response.read()
    try:
        schema: dict[str, Any] = json.loads(body)["action"]
        return {"properties": {}} | schema
    except (ValueError, KeyError, TypeError):
        raise ServerFailure("its /schema is not that of an OpenEnv server") from None


class Socket:
    """One session, in which each message gets one response."""

    def __init__(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        self._websocket = websocket
        self._responses = asyncio.Queue[str | None]()

    async def read(self) -> None:
        """Queue the responses until the server closes. aiohttp answers pings only while it is reading."""
        try:
            async for message in self._websocket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._responses.put_nowait(message.data)
        finally:
            self._responses.put_nowait(None)

    async def send(self, **message: Any) -> None:
        # A server that has closed may first have said why, and that response is still to be read.
        with contextlib.suppress(ConnectionError):
            await self._websocket.send_str(json.dumps(message, default=str))

    async def ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Send a `reset` or a `step`, and return `observation`, `reward` and `done`. Raises ServerFailure."""
        await self.send(type=kind, data=data)
        if (text := await self._responses.get()) is None:
            self._responses.put_nowait(None)
            raise Unavailable("the server closed the connection")
        try:
            response = json.loads(text)
            if response["type"] == "error" and response["data"].get("code") == "CAPACITY_REACHED":
                raise Unavailable("all of the server's sessions are taken")
            if response["type"] == "error":
                raise ErrorResponse(response["data"])
            return {**response["data"], "observation": dict(response["data"]["observation"])}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ServerFailure(f"the server answered {text!r:.200}, and not an observation") from None


@contextlib.asynccontextmanager
async def open_socket(url: str, headers: dict[str, str], closing_seconds: float) -> AsyncIterator[Socket]:
    """Open a session. On leaving, wait until the server has closed it, and so has room for another."""
    address = f"{url.rstrip('/')}/ws"
    async with _http(headers) as http, http.ws_connect(address, max_msg_size=_MAX_MESSAGE_BYTES) as websocket:
        socket = Socket(websocket)
        reader = asyncio.create_task(socket.read())
        try:
            yield socket
            await socket.send(type="close")
            await asyncio.wait([reader], timeout=closing_seconds)
        finally:
            reader.cancel()
