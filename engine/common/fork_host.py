"""The driver's side of a fork host: a process that loads the user's code once, and forks on request.

`rlctl.system.fork_host` is the host's own side. The messages are JSON lines.
"""

import asyncio
import json
import resource
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlctl.engine.common.user_processes import LOADING_SECONDS, kill_group, start
from rlctl.errors import BadInput
from rlctl.system.environment import python

_MAX_RESPONSE_BYTES = 2**26
_MAX_PENDING_FORKS = 64  # the host's socket has room for about 270 requests
_TRIES = 3


class UserCodeFailure(Exception):
    """The user's code raised, died or took too long."""

    def __init__(self, cause: str, *, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock

    async def ask(self, message: object, seconds: float | None) -> Any:
        """Send a message, unless it is None, and return the response.

        Raises UserCodeFailure, TimeoutError, or ConnectionError if the process died.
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
            raise UserCodeFailure(response["error"])
        return response["value"]


class ForkHost:
    def __init__(self, module: str, folder: Path, output: Path | None) -> None:
        """`module` is the host's entry point. It runs in `folder`, and prints to the file `output`."""
        self._module = module
        self._cwd = folder
        self._output = output
        self._process: asyncio.subprocess.Process | None = None
        self._pending_forks = asyncio.Semaphore(_MAX_PENDING_FORKS)
        self._restart_lock = asyncio.Lock()

    def refusal(self, cause: str) -> BadInput:
        """Return the error for code that does not work."""
        raise NotImplementedError

    async def start(self) -> None:
        """Start the host with `launch`. This is called again if the host has died."""
        raise NotImplementedError

    async def launch(self, settings: Mapping[str, Any]) -> Any:
        """Start the host's process, send it the settings, and return its response."""
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # each fork takes a socket
        for _ in range(_TRIES):
            await self.stop()
            ours, theirs = socket.socketpair()
            with theirs:
                self._connection = Connection(ours)
                self._process = await start(
                    python(self._module, str(theirs.fileno())),
                    self._cwd,
                    self._output,
                    {"PYTHONHASHSEED": "0"},
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            try:
                return await self._connection.ask(settings, LOADING_SECONDS)
            except (UserCodeFailure, TimeoutError) as error:
                cause = str(error) or f"it took over {LOADING_SECONDS:g} s"
                break
            except ConnectionError:
                cause = "its process died"
        raise self.refusal(f"it cannot be loaded: {cause}")

    async def stop(self) -> None:
        if process := self._process:
            self._process = None
            self._connection.socket.close()
            if process.returncode is None:
                kill_group(process.pid)
            await process.wait()

    async def fork(self) -> tuple[Connection, int]:
        """Fork the host, and return the fork's connection and process id. A dead host is restarted."""
        async with self._pending_forks:
            for _ in range(_TRIES):
                async with self._restart_lock:
                    process, host_socket = self._process, self._connection.socket
                ours, theirs = socket.socketpair()
                try:
                    with theirs:
                        socket.send_fds(host_socket, [b"1"], [theirs.fileno()])
                    connection = Connection(ours)
                    return connection, await connection.ask(None, LOADING_SECONDS)
                except asyncio.CancelledError:
                    ours.close()
                    raise
                except OSError:
                    ours.close()
                    async with self._restart_lock:
                        if self._process is process:  # else another call has met the same death
                            await self.start()
        raise self.refusal("its process dies whenever it forks")
