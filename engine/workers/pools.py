"""Pools: groups of workers that train nothing, and so can be replaced while the run goes on."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from rlctl.engine.common.faults import Fault
from rlctl.engine.workers.group import WorkerGroup
from rlctl.engine.workers.interface import Worker
from rlctl.engine.workers.replicas import Group, Replicas
from rlctl.engine.workers.rpc import Call
from rlctl.errors import RlctlError

_MAX_LOSSES_IN_A_ROW = 3


class WorkerReplaced(Exception):
    """The worker is a new one. It has none of the requests or the weights that the lost worker was given."""


class RestartableGroup(Group, Protocol):
    async def restart(self, rank: int) -> None:
        """End a worker, and start another in its place."""


class Pool(WorkerGroup):
    """A group in which a lost worker is replaced, and a stateless call is then retried.

    Any other call raises `WorkerReplaced`, until its caller has taken the rank out of `replaced`.
    """

    def __init__(
        self, group: RestartableGroup, report: Callable[[Fault | None], None], ranks_per_replica: int = 1
    ) -> None:
        """`report` is called with each loss, and with None once the replacement is ready.

        The ranks of a split model's replica count as one worker. The loss of such a rank is left to a new
        attempt, because its peers may be stuck in a collective.
        """
        self._replicas = Replicas(group, ranks_per_replica)
        self._max_losses = _MAX_LOSSES_IN_A_ROW if ranks_per_replica == 1 else 0
        self.size = self._replicas.size
        self.replaced: set[int] = set()
        self._group, self._report = group, report
        self._setup_calls: list[dict[str, Call]] = [{} for _ in range(self.size)]
        self._replacements: dict[int, asyncio.Task[None]] = {}
        self._losses = [0] * self.size

    async def send(self, rank: int, call: Call) -> Any:
        while True:
            replacement = self._replacements.get(rank)
            if replacement:
                await asyncio.shield(replacement)
            if rank in self.replaced and not call.rpc.stateless:
                raise WorkerReplaced
            try:
                result = await self._replicas.send(rank, call)
            except Fault as fault:
                if self._replacements.get(rank) is replacement:  # else another call has met the same loss
                    self.replaced.add(rank)
                    self._replacements[rank] = asyncio.create_task(self._replace(rank, fault))
                continue
            if call.rpc.setup:
                self._setup_calls[rank][call.name] = call
            if call.rpc.phase in ("scoring", "rewarding") or (call.is_to(Worker.sample) and result):
                self._losses[rank] = 0
            return result

    async def _replace(self, rank: int, fault: Fault) -> None:
        """A worker that keeps dying before it has done any work is left to a new attempt."""
        while fault.kind == "lost_worker" and self._losses[rank] < self._max_losses:
            self._losses[rank] += 1
            self._report(fault)
            try:
                await self._group.restart(rank)
                for call in list(self._setup_calls[rank].values()):
                    await self._group.send(rank, call)
            except Fault as next_fault:
                fault = next_fault
            except RlctlError as error:  # no mistake of the user's: the lost worker had the same settings
                fault = Fault(error.place, error.cause, "lost_worker")
            else:
                self._report(None)
                return
        raise fault
