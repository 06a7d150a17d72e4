"""The driver's side of the tools that are servers: a client and a connection for each episode."""

import asyncio
import contextlib
import json
import os
import resource
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

from rlctl.config.schema.tool import EnvironmentTool, McpTools
from rlctl.engine.common.fork_host import UserCodeFailure
from rlctl.errors import BadInput, describe
from rlctl.text.display import truncate_at_word

T = TypeVar("T")
_CLOSING_SECONDS = 5.0
_MAX_CAUSE_LENGTH = 2000


class ServerFailure(UserCodeFailure):
    """A server cannot be reached or has failed. That is the episode's error, and not the model's."""


def _first_in_group(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def cause_of(error: BaseException) -> str:
    """Describe a failure. A task group's exception is described by the first exception in it."""
    error = _first_in_group(error)
    cause = str(error) if isinstance(error, ServerFailure) else describe(error)
    return truncate_at_word(cause, _MAX_CAUSE_LENGTH)


def json_fault(arguments: dict[str, Any]) -> str | None:
    """Describe a value that Python's parser accepts and a server does not: NaN, or a lone surrogate."""
    try:
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return "a value is not valid JSON"
    return None


class Client(ABC):
    """One episode's client of a server. Its async methods are named as those of an `Adapter`."""

    @abstractmethod
    def disconnect(self, then: Callable[[], None]) -> None:
        """Begin to close the connection, if there is one, and call `then` once it is closed."""


class Server(ABC):
    """The server that one `[[tool]]` table names."""

    fix: str
    """What the user can do about a server that is refused."""

    def __init__(
        self, place: str, settings: EnvironmentTool | McpTools, address: str, max_sessions: int
    ) -> None:
        self.place = place
        self.settings = settings
        self.slots = asyncio.Semaphore(max_sessions)
        self.schemas: list[dict[str, Any]] = []
        self.connections: set[asyncio.Task[None]] = set()
        self._address = address

    @abstractmethod
    async def load(self) -> None:
        """Ask the server what it offers, and set `schemas`."""

    @abstractmethod
    def client(self) -> Client:
        """Return a client that has not connected yet."""

    @property
    def headers(self) -> dict[str, str]:
        key = os.environ.get(self.settings.key_secret or "", "").strip()
        return {"Authorization": f"Bearer {key}"} if key else {}

    async def start(self) -> None:
        if (name := self.settings.key_secret) and not self.headers:
            raise BadInput(f"{self.place}.key_secret", f"{name} is not set", f"Export {name}=...")
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # each episode takes a few files
        try:
            await self.load()
        except BadInput:
            raise
        except Exception as error:
            raise self.refusal(f"it cannot be loaded: {cause_of(error)}") from None

    @contextlib.asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.settings.timeout_seconds):
                yield
        except TimeoutError:
            raise ServerFailure(f"no answer within {self.settings.timeout_seconds:g} s") from None

    def refusal(self, cause: str) -> BadInput:
        return BadInput(f"{self.place} ({self._address})", cause, self.fix)

    def session(self) -> "ServerSession":
        return ServerSession(self)

    async def stop(self) -> None:
        """Wait for the connections that are closing, and cancel those that take long."""
        if self.connections:
            _, slow = await asyncio.wait(self.connections, timeout=_CLOSING_SECONDS)
            for connection in slow:
                connection.cancel()
            await asyncio.gather(*slow, return_exceptions=True)


class Connection(Generic[T]):
    """Keeps an async context manager open in a task of its own.

    So a connection answers pings while the model writes, and an episode that is cancelled closes it without
    waiting. The MCP client also requires that one task enters and leaves it.
    """

    def __init__(self, server: Server, manager: AbstractAsyncContextManager[T]) -> None:
        self._opened = asyncio.Future[T]()
        self._released = asyncio.Event()
        self._failure = ServerFailure("the connection was closed")
        self.task = asyncio.create_task(self._hold(manager))
        server.connections.add(self.task)
        self.task.add_done_callback(server.connections.discard)

    async def _hold(self, manager: AbstractAsyncContextManager[T]) -> None:
        try:
            async with manager as value:
                self._opened.set_result(value)
                await self._released.wait()
        except ServerFailure as error:
            self._failure = error
        except Exception as error:
            self._failure = ServerFailure(cause_of(error))
            self._failure.__cause__ = _first_in_group(error)

    async def get(self) -> T:
        """Wait until the connection is open. Raises ServerFailure if it has failed."""
        either: list[asyncio.Future[Any]] = [self._opened, self.task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.task.done():
            raise self._failure
        return self._opened.result()

    def close(self, then: Callable[[], None] = lambda: None) -> None:
        self._released.set()
        if not self._opened.done():
            self.task.cancel()
        self.task.add_done_callback(lambda _: then())


class ServerSession:
    """One episode's use of a server, with the interface of a `Session`."""

    def __init__(self, server: Server) -> None:
        self._slots = server.slots
        self._client = server.client()
        self._has_slot = False
        self.is_used = False

    async def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the client. Raises UserCodeFailure."""
        await self.reserve()
        self.is_used = True
        return await getattr(self._client, method)(*arguments)

    async def reserve(self) -> None:
        if not self._has_slot:
            self._has_slot = await self._slots.acquire()

    def close(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._client.disconnect(then=self._slots.release)
