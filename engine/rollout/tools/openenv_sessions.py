"""Opens sessions on an OpenEnv server, which has room for only so many."""

import asyncio
import contextlib
import time
from typing import Any

from rlctl.engine.rollout.tools.openenv_socket import (
    Socket,
    Unavailable,
    open_socket,
)
from rlctl.engine.rollout.tools.servers import Connection, Server, ServerFailure

_POLL_SECONDS = 0.5  # nothing tells a client when another client's session ends
_Opened = tuple[Connection[Socket], dict[str, Any]]


class SessionQueue:
    def __init__(self, server: Server, url: str) -> None:
        self._server = server
        self._url = url
        self._open_sessions = 0
        self._session_ended = asyncio.Event()
        self._waiting = asyncio.Lock()

    async def open(self, kind: str, data: dict[str, Any]) -> _Opened:
        """Open a session with its first message. While the server is full or away, episodes wait in order.

        The wait has no deadline as long as this run has sessions open, since those will end.
        """
        seconds = self._server.settings.timeout_seconds
        if not self._waiting.locked():
            with contextlib.suppress(Unavailable):
                return await self._try_session(kind, data)
        async with self._waiting:
            progressed = time.monotonic()
            while True:
                self._session_ended.clear()
                if self._open_sessions:
                    progressed = time.monotonic()
                try:
                    return await self._try_session(kind, data)
                except Unavailable as error:
                    if not self._open_sessions and time.monotonic() - progressed > seconds:
                        raise ServerFailure(f"no session within {seconds:g} s: {error}") from None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._session_ended.wait()

    async def _try_session(self, kind: str, data: dict[str, Any]) -> _Opened:
        server = self._server
        connection = Connection(
            server, open_socket(self._url, server.headers, server.settings.timeout_seconds)
        )
        try:
            async with server.deadline():
                response = await (await connection.get()).ask(kind, data)
        except BaseException:
            connection.close()
            raise
        self._open_sessions += 1
        connection.task.add_done_callback(self._end_session)
        return connection, response

    def _end_session(self, _: object) -> None:
        self._open_sessions -= 1
        self._session_ended.set()
