"""Decides when another episode's agent may start. This affects only timing, never a result."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rlctl.system.machine import available_memory_bytes, count_cpus

_STARTING_PER_CORE = 4
_STARTING_SECONDS = 5.0
_SPARE_BYTES = 2**29
_BYTES_PER_AGENT = 2**28
"""What an agent that is still starting is expected to take."""
_POLL_SECONDS = 0.05


class Admission:
    """Limits the agents that run, and those that are starting, which have not called the model yet.

    Hundreds of interpreters that import their libraries at once would exhaust the memory before it is seen to
    be short, and would use up their timeouts waiting for a core.
    """

    def __init__(self, max_processes: int) -> None:
        self._free_slots = asyncio.LifoQueue[int]()
        for slot in reversed(range(max_processes)):
            self._free_slots.put_nowait(slot)
        self._turn = asyncio.Lock()
        self._running = 0
        self._starting: set[asyncio.Future[None]] = set()
        self._max_starting = _STARTING_PER_CORE * count_cpus()

    @contextlib.asynccontextmanager
    async def admit(self, first_call: asyncio.Event) -> AsyncIterator[int]:
        """Wait until an agent may start, and yield a number that no other running agent has."""
        async with self._turn:
            while self._running and not self._has_room():
                if self._starting:
                    await asyncio.wait(self._starting, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(_POLL_SECONDS)
            slot = await self._free_slots.get()
            self._running += 1
            starting = asyncio.create_task(_wait_until_started(first_call))
            self._starting.add(starting)
            starting.add_done_callback(self._starting.discard)
        try:
            yield slot
        finally:
            starting.cancel()
            self._running -= 1
            self._free_slots.put_nowait(slot)

    def _has_room(self) -> bool:
        count = len(self._starting) + 1
        return (
            count <= self._max_starting and available_memory_bytes() > _SPARE_BYTES + count * _BYTES_PER_AGENT
        )


async def _wait_until_started(first_call: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_STARTING_SECONDS):
            await first_call.wait()
