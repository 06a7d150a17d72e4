"""The driver's side of the user's tools: a host process for each table, and a fork for each session."""

import asyncio
import json
import socket
from pathlib import Path
from typing import Any

from rlctl.config.schema.tool import UserTool
from rlctl.engine.common.user_processes import LOADING_SECONDS, kill_group, start
from rlctl.errors import BadInput
from rlctl.run.code import copy_of
from rlctl.system.environment import python

_MAX_RESPONSE_BYTES = 2**26
_MAX_PENDING_FORKS = 64  # the host's socket has room for about 270 requests
_TRIES = 3


class ToolFailure(Exception):
    """The user's code raised, died or took too long."""

    def __init__(self, cause: str, *, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class _Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock

    async def ask(self, message: object, seconds: float) -> Any:
        """Send a message, unless it is None, and return the response.

        Raises ToolFailure, TimeoutError, or ConnectionError if the process died.
        """
        loop = asyncio.get_running_loop()
        data = bytearray()
        async with asyncio.timeout(seconds):
            if message:
                await loop.sock_sendall(self.socket, json.dumps(message, default=str).encode() + b"\n")
            while not data.endswith(b"\n"):
                chunk = await loop.sock_recv(self.socket, 2**16)
                if not chunk or len(data) > _MAX_RESPONSE_BYTES:
                    raise ConnectionError
                data += chunk
        response = json.loads(data)
        if "error" in response:
            raise ToolFailure(response["error"])
        return response["value"]


class ToolHost:
    """The process that has loaded one `[[tool]]` table. `host.py` is its entry point."""

    def __init__(
        self, place: str, settings: UserTool, code: Path, output: Path | None, max_forks: int
    ) -> None:
        """`code` is the run's copy of the user's files, and `output` is the file for what they print."""
        self.place = place
        self.settings = settings
        self._output = output
        self._cwd = code.parents[1]
        self._copy = copy_of(place, settings.path, code)
        self._process: asyncio.subprocess.Process | None = None
        self._pending_forks = asyncio.Semaphore(_MAX_PENDING_FORKS)
        self._restart_lock = asyncio.Lock()
        self.slots = asyncio.Semaphore(max_forks)
        self.schemas: list[dict[str, Any]] = []

    async def start(self) -> None:
        for _ in range(_TRIES):
            await self.stop()
            ours, theirs = socket.socketpair()
            with theirs:
                self._connection = _Connection(ours)
                self._process = await start(
                    python("rlctl.engine.rollout.tools.host", str(theirs.fileno())),
                    self._cwd,
                    self._output,
                    {"PYTHONHASHSEED": "0"},
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            try:
                settings = self.settings.model_dump() | {"path": str(self._copy)}
                self.schemas = await self._connection.ask(settings, LOADING_SECONDS)
                return
            except (ToolFailure, TimeoutError) as error:
                cause = str(error) or f"it took over {LOADING_SECONDS:g} s"
                break
            except ConnectionError:
                cause = "its process died"
        raise self.refusal(f"it cannot be loaded: {cause}")

    def refusal(self, cause: str) -> BadInput:
        """Return the error for a tool that does not work. It names the user's file, not the run's copy."""
        return BadInput(
            f"{self.place} ({self.settings.path})",
            cause.replace(str(self._copy.parent), str(Path(self.settings.path).parent)),
            "Fix the file. A run has a copy of it, and of the Python files and packages beside it.",
        )

    async def stop(self) -> None:
        if process := self._process:
            self._process = None
            self._connection.socket.close()
            if process.returncode is None:
                kill_group(process.pid)
            await process.wait()

    async def fork(self) -> tuple[_Connection, int]:
        """Fork the host, and return the fork's connection and process id. A dead host is restarted."""
        async with self._pending_forks:
            for _ in range(_TRIES):
                async with self._restart_lock:
                    process, host_socket = self._process, self._connection.socket
                ours, theirs = socket.socketpair()
                try:
                    with theirs:
                        socket.send_fds(host_socket, [b"1"], [theirs.fileno()])
                    connection = _Connection(ours)
                    return connection, await connection.ask(None, LOADING_SECONDS)
                except OSError:
                    ours.close()
                    async with self._restart_lock:
                        if self._process is process:  # else another call has met the same death
                            await self.start()
        raise self.refusal("its process dies whenever it forks")


class Session:
    """A fork of a host, made at the first request. If it dies, the requests are replayed in a new fork."""

    def __init__(self, host: ToolHost) -> None:
        self._host = host
        self._history: list[object] = []
        self._fork: tuple[_Connection, int] | None = None
        self._has_slot = False

    async def ask(self, *message: object) -> Any:
        """Call a method of the fork's `Adapter`, given its name and arguments. Raises ToolFailure."""
        seconds = self._host.settings.timeout_seconds
        await self.reserve()
        for _ in range(_TRIES):
            try:
                replayed = [] if self._fork else self._history
                self._fork = self._fork or await self._host.fork()
                for request in (*replayed, message):
                    response = await self._fork[0].ask(request, seconds)
            except TimeoutError:
                self._end(kill=True)
                raise ToolFailure(f"no answer within {seconds:g} s", timed_out=True) from None
            except ConnectionError:
                self._end(kill=False)
            except asyncio.CancelledError:
                self._end(kill=True)
                raise
            else:
                self._history.append(message)
                return response
        raise ToolFailure("its process died")

    @property
    def is_used(self) -> bool:
        return bool(self._history)

    async def reserve(self) -> None:
        if not self._has_slot:
            self._has_slot = await self._host.slots.acquire()

    def _end(self, *, kill: bool) -> None:
        """Let go of the fork. An idle fork needs no kill, since it exits when its connection closes."""
        if self._fork:
            connection, group = self._fork
            self._fork = None
            if kill:
                kill_group(group)
            connection.socket.close()

    def close(self) -> None:
        self._end(kill=False)
        if self._has_slot:
            self._has_slot = False
            self._host.slots.release()
