"""Presents a group's ranks as replicas, each of which holds one copy of a split model."""

from typing import Any, Protocol

from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.workers.group import WorkerGroup
from rlctl.engine.workers.interface import Worker
from rlctl.engine.workers.rpc import Call


class Group(Protocol):
    size: int

    async def send(self, rank: int, call: Call) -> Any: ...


class Replicas(WorkerGroup):
    """A call to a replica goes to all of its ranks, which are consecutive."""

    def __init__(self, ranks: Group, ranks_per_replica: int) -> None:
        self.size = ranks.size // ranks_per_replica
        self._ranks, self._width = ranks, ranks_per_replica
        self._errors: dict[int, Exception] = {}
        """Each replica's first error. Its other ranks may wait in a collective, and would answer no call."""

    async def send(self, rank: int, call: Call) -> Any:
        """Return the completions of all the replica's ranks, or for another call the last rank's result."""
        if self._width == 1:
            return await self._ranks.send(rank, call)
        if rank in self._errors:
            raise self._errors[rank]
        members = range(rank * self._width, (rank + 1) * self._width)
        try:
            results = await gather_or_cancel(self._ranks.send(member, call) for member in members)
        except Exception as error:
            self._errors.setdefault(rank, error)
            raise
        if call.is_to(Worker.sample):
            return {id: completion for finished in results for id, completion in finished.items()}
        return results[-1]
