"""The driver's side of sampling: one awaitable call per request, batched on the way to the workers."""

import asyncio
import itertools
from dataclasses import dataclass, field

from rlctl.engine.common.trajectory import Completion, Key, Request
from rlctl.engine.workers.group import WorkerGroup


@dataclass
class _Lane:
    """The traffic to one rank."""

    unsent: dict[int, Request] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    ended: list[Key] = field(default_factory=list)
    awaited: dict[int, asyncio.Future[Completion]] = field(default_factory=dict)
    pump: asyncio.Task[None] | None = None


class Dispatcher:
    def __init__(self, workers: WorkerGroup, model: str = "policy") -> None:
        self._workers, self._model = workers, model
        self._lanes = [_Lane() for _ in range(workers.size)]
        self._ids = itertools.count()

    def rank(self, key: Key) -> int:
        """A group stays together, to share its prompt, and an episode where its earlier turns are."""
        return key.prompt % len(self._lanes)

    def end(self, episode: Key) -> None:
        """The sampler hears of it with its next work."""
        self._lanes[self.rank(episode)].ended.append(episode)

    async def sample(self, request: Request) -> Completion:
        rank = self.rank(request.key)
        lane, id = self._lanes[rank], next(self._ids)
        lane.unsent[id] = request
        lane.awaited[id] = asyncio.Future()
        if lane.pump is None or lane.pump.done():
            lane.pump = asyncio.create_task(self._pump(rank))
        try:
            return await lane.awaited[id]
        except asyncio.CancelledError:
            if lane.unsent.pop(id, None) is None:
                lane.cancelled.append(id)
            raise
        finally:
            del lane.awaited[id]

    async def _pump(self, rank: int) -> None:
        lane = self._lanes[rank]
        try:
            while lane.cancelled or not all(future.done() for future in lane.awaited.values()):
                unsent, cancelled, ended = lane.unsent, lane.cancelled, lane.ended
                lane.unsent, lane.cancelled, lane.ended = {}, [], []
                replies: dict[int, Completion] = await self._workers.call(
                    rank, "sample", unsent, cancelled, self._model, ended
                )
                for id, reply in replies.items():
                    if id in lane.awaited and not lane.awaited[id].done():
                        lane.awaited[id].set_result(reply)
        except Exception as error:
            lane.unsent.clear()
            for future in lane.awaited.values():
                if not future.done():
                    future.set_exception(error)
