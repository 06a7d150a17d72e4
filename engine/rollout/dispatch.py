"""Turns generation into one awaitable call for each request, and batches the requests to each worker."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass, field

from rlctl.engine.common.trajectory import Completion, Key, Request
from rlctl.engine.workers.group import WorkerGroup
from rlctl.engine.workers.interface import Worker

_DELIVERIES_PER_ITERATION = 2


@dataclass
class _RankQueue:
    """What the next call of `Worker.sample` on one rank will carry, and who waits for that rank."""

    unsent: dict[int, Request] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    ended: list[Key] = field(default_factory=list)
    interrupts: bool = False
    futures: dict[int, asyncio.Future[Completion]] = field(default_factory=dict)
    poller: asyncio.Task[None] | None = None


class Dispatcher:
    def __init__(self, workers: WorkerGroup, model: str = "policy") -> None:
        self._workers, self._model = workers, model
        self._queues = [_RankQueue() for _ in range(workers.size)]
        self._ids = itertools.count()
        self._undelivered: deque[tuple[asyncio.Future[Completion], Completion]] = deque()

    def rank(self, key: Key) -> int:
        """Choose a request's rank. A group shares its prompt's KV cache there, as do an episode's turns."""
        return key.prompt % len(self._queues)

    def end_episode(self, episode: Key) -> None:
        """Let the sampler free an episode's KV cache. The sampler is told with its next call."""
        self._queues[self.rank(episode)].ended.append(episode)

    async def interrupt(self, rank: int) -> None:
        """Have a worker end its completions where they are, and wait until it is idle. The caller must hold
        new requests back meanwhile."""
        queue = self._queues[rank]
        if queue.poller and not queue.poller.done():
            queue.interrupts = True
            await asyncio.wait([queue.poller])
            queue.interrupts = False

    async def sample(self, request: Request) -> Completion:
        rank = self.rank(request.key)
        queue = self._queues[rank]
        id = next(self._ids)
        queue.unsent[id] = request
        queue.futures[id] = asyncio.Future()
        if queue.poller is None or queue.poller.done():
            queue.poller = asyncio.create_task(self._poll(rank))
        try:
            return await queue.futures[id]
        except asyncio.CancelledError:
            if queue.unsent.pop(id, None) is None:
                queue.cancelled.append(id)
            raise
        finally:
            queue.futures.pop(id, None)

    async def _poll(self, rank: int) -> None:
        queue = self._queues[rank]
        try:
            while queue.cancelled or not all(future.done() for future in queue.futures.values()):
                unsent, cancelled, ended = queue.unsent, queue.cancelled, queue.ended
                queue.unsent, queue.cancelled, queue.ended = {}, [], []
                finished = await self._workers.call(
                    rank, Worker.sample, unsent, cancelled, self._model, ended, queue.interrupts
                )
                is_delivering = bool(self._undelivered)
                for id, completion in finished.items():
                    if id in queue.futures:
                        self._undelivered.append((queue.futures.pop(id), completion))
                if not is_delivering:
                    self._deliver()
        except Exception as error:
            queue.unsent.clear()
            for future in queue.futures.values():
                if not future.done():
                    future.set_exception(error)

    def _deliver(self) -> None:
        """Wake a few callers in each iteration of the event loop.

        Hundreds of turns can end in one call, and each takes the driver a fraction of a millisecond. If all
        were woken at once, no worker would get its next call until the last of them had been handled.
        """
        for _ in range(min(len(self._undelivered), _DELIVERIES_PER_ITERATION)):
            future, completion = self._undelivered.popleft()
            if not future.done():
                future.set_result(completion)
        if self._undelivered:
            asyncio.get_running_loop().call_soon(self._deliver)
