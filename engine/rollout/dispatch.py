"""Turns generation into one awaitable call for each request, and batches the requests to each worker."""

import asyncio
import itertools
from dataclasses import dataclass, field

from rlctl.engine.common.trajectory import Completion, Key, Request
from rlctl.engine.workers.group import WorkerGroup
from rlctl.engine.workers.interface import Worker


@dataclass
class _RankQueue:
    """What the next call of `Worker.sample` on one rank will carry, and who waits for that rank."""

    unsent: dict[int, Request] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    ended: list[Key] = field(default_factory=list)
    futures: dict[int, asyncio.Future[Completion]] = field(default_factory=dict)
    poller: asyncio.Task[None] | None = None


class Dispatcher:
    def __init__(self, workers: WorkerGroup, model: str = "policy") -> None:
        self._workers, self._model = workers, model
        self._queues = [_RankQueue() for _ in range(workers.size)]
        self._ids = itertools.count()

    def rank(self, key: Key) -> int:
        """Choose a request's rank. A group shares its prompt's KV cache there, as do an episode's turns."""
        return key.prompt % len(self._queues)

    def end_episode(self, episode: Key) -> None:
        """Let the sampler free an episode's KV cache. The sampler is told with its next call."""
        self._queues[self.rank(episode)].ended.append(episode)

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
            del queue.futures[id]

    async def _poll(self, rank: int) -> None:
        queue = self._queues[rank]
        try:
            while queue.cancelled or not all(future.done() for future in queue.futures.values()):
                unsent, cancelled, ended = queue.unsent, queue.cancelled, queue.ended
                queue.unsent, queue.cancelled, queue.ended = {}, [], []
                finished = await self._workers.call(
                    rank, Worker.sample, unsent, cancelled, self._model, ended
                )
                for id, completion in finished.items():
                    if id in queue.futures and not queue.futures[id].done():
                        queue.futures[id].set_result(completion)
        except Exception as error:
            queue.unsent.clear()
            for future in queue.futures.values():
                if not future.done():
                    future.set_exception(error)
