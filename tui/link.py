"""The UI's connection to the daemon. ZeroMQ calls block, so each socket has a thread of its own."""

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
_PATIENCE = 3 * protocol.HEARTBEAT_SECONDS


class Link:
    def __init__(self, where: Home | Key, *, read_only: bool) -> None:
        self.where, self.read_only = where, read_only
        self._asker, self._listener = Client(where, timeout=2 * _PATIENCE), Client(where, timeout=_PATIENCE)
        self._asking, self._listening = (ThreadPoolExecutor(1, name) for name in ("requests", "doorbell"))

    async def ask(self, request: protocol.Request[T]) -> T:
        return await asyncio.wrap_future(self._asking.submit(self._asker.ask, request))

    async def greet(self) -> Status:
        """Not behind the screens' requests, which can be slow."""
        return await asyncio.wrap_future(self._listening.submit(self._listener.ask, protocol.GetStatus()))

    async def next_ring(self) -> int:
        """The number of the daemon's newest event. Raises if it misses a few heartbeats."""
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:  # in short waits, so that quitting is quick
            heard = await asyncio.wrap_future(self._listening.submit(self._listener.listen, 0.5))
            if heard is not None:
                return heard
        raise Unreachable("daemon", "no heartbeat")

    async def command(self, *arguments: str) -> str:
        """Run a command of rlctl's. Checking a recipe runs the user's code, which must not print here."""
        own = {"RLCTL_HOME": str(self.where.root), "RLCTL_KEY": ""} if isinstance(self.where, Home) else {}
        child = await asyncio.create_subprocess_exec(
            *python("rlctl", *(argument.replace("\0", "") for argument in arguments)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=inherited("*") | own,
        )
        out, err = (text.decode(errors="replace") for text in await child.communicate())
        if child.returncode:
            raise RlctlError(arguments[0], err.rpartition("\nerror: ")[2].removeprefix("error: ").strip())
        return "\n".join([out.strip(), *(line for line in err.split("\n") if line.startswith("note: "))])

    def close(self) -> None:
        for thread, client in ((self._asking, self._asker), (self._listening, self._listener)):
            thread.submit(client.__exit__)
            thread.shutdown(wait=False)
