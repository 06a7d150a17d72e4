"""An async client of the daemon. ZeroMQ calls block, so each socket has its own thread."""

import asyncio
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rlctl.client.connection import Client
from rlctl.errors import RlctlError, Unreachable
from rlctl.rpc import protocol
from rlctl.rpc.keys import Key
from rlctl.rpc.reports import Status
from rlctl.system.environment import inherited, python
from rlctl.system.paths import Home

T = TypeVar("T")
_HEARTBEAT_TIMEOUT = 3 * protocol.HEARTBEAT_SECONDS


class AsyncClient:
    def __init__(self, where: Home | Key, *, read_only: bool) -> None:
        self.where = where
        self.read_only = read_only
        self._requests = Client(where, timeout=2 * _HEARTBEAT_TIMEOUT)
        self._events = Client(where, timeout=_HEARTBEAT_TIMEOUT)
        self._request_thread = ThreadPoolExecutor(1, "requests")
        self._event_thread = ThreadPoolExecutor(1, "events")

    async def ask(self, request: protocol.Request[T]) -> T:
        return await asyncio.wrap_future(self._request_thread.submit(self._requests.ask, request))

    async def get_status(self) -> Status:
        """Get the status on the event socket, so that it does not wait behind the screens' slow requests."""
        return await asyncio.wrap_future(self._event_thread.submit(self._events.ask, protocol.GetStatus()))

    async def next_event(self) -> int:
        """Wait for the number of the daemon's newest event. Raises `Unreachable` after missed heartbeats."""
        deadline = time.monotonic() + _HEARTBEAT_TIMEOUT
        while time.monotonic() < deadline:  # in short waits, so that quitting is quick
            newest = await asyncio.wrap_future(self._event_thread.submit(self._events.listen, 0.5))
            if newest is not None:
                return newest
        raise Unreachable("daemon", "no heartbeat")

    async def run_cli(self, *arguments: str) -> str:
        """Run an rlctl command in a subprocess, since a check runs user code that must not print here."""
        home = {"RLCTL_HOME": str(self.where.root), "RLCTL_KEY": ""} if isinstance(self.where, Home) else {}
        child = await asyncio.create_subprocess_exec(
            *python("rlctl", *(argument.replace("\0", "") for argument in arguments)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=inherited("*") | home,
        )
        out, err = (text.decode(errors="replace") for text in await child.communicate())
        if child.returncode:
            raise RlctlError(arguments[0], err.rpartition("\nerror: ")[2].removeprefix("error: ").strip())
        return "\n".join([out.strip(), *(line for line in err.split("\n") if line.startswith("note: "))])

    def close(self) -> None:
        for thread, client in ((self._request_thread, self._requests), (self._event_thread, self._events)):
            thread.submit(client.__exit__)
            thread.shutdown(wait=False)
