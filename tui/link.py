"""The UI's connection to the daemon. ZeroMQ calls block, so each socket has a thread of its own."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rlctl import protocol
from rlctl.client import Client
from rlctl.errors import Unreachable
from rlctl.keys import Key
from rlctl.paths import Home

T = TypeVar("T")
_PATIENCE = 3 * protocol.HEARTBEAT_SECONDS


class Link:
    def __init__(self, where: Home | Key) -> None:
        self._asker, self._listener = Client(where, timeout=_PATIENCE), Client(where)
        self._asking, self._listening = (ThreadPoolExecutor(1, name) for name in ("requests", "doorbell"))

    async def ask(self, request: protocol.Request[T]) -> T:
        return await asyncio.wrap_future(self._asking.submit(self._asker.ask, request))

    async def next_ring(self) -> int:
        """The number of the daemon's newest event. Raises if it misses a few heartbeats."""
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:  # in short waits, so that quitting is quick
            heard = await asyncio.wrap_future(self._listening.submit(self._listener.listen, 0.25))
            if heard is not None:
                return heard
        raise Unreachable("daemon", "no heartbeat")

    def close(self) -> None:
        for thread, client in ((self._asking, self._asker), (self._listening, self._listener)):
            thread.submit(client.__exit__)
            thread.shutdown(wait=False)
