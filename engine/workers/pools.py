"""Workers that train nothing, and so can be replaced while the run goes on."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from rlctl.engine.common.faults import Fault
from rlctl.engine.workers.group import WorkerGroup
from rlctl.errors import RlctlError

_SETTING_UP = ("borrow", "load_models", "retune")
_SELF_CONTAINED = (*_SETTING_UP, "score", "grade", "fingerprint", "take_peak_memory", "take_guesses", "sleep")
_WORK = ("score", "grade")
_MOST_IN_A_ROW = 3


class Replaced(Exception):
    """The worker is a new one. It has none of the requests or the weights that the last was given."""


class Replaceable(WorkerGroup, Protocol):
    async def restart(self, rank: int) -> None:
        """End a worker, and start another in its place."""


class Pool:
    """A group in which a lost worker is replaced. A call that needs nothing from earlier ones is made again.
    Any other raises `Replaced`, until its caller has taken the rank out of `new`."""

    def __init__(self, group: Replaceable, tell: Callable[[Fault | None], None]) -> None:
        """`tell` hears of each loss, and then of None once it is made good."""
        self._group, self._tell, self.size = group, tell, group.size
        self.new: set[int] = set()
        self._setup: list[dict[str, tuple[Any, ...]]] = [{} for _ in range(self.size)]
        self._mending: dict[int, asyncio.Task[None]] = {}
        self._losses = [0] * self.size

    @property
    def pools(self) -> Mapping[str, "Pool"]:
        return {}

    @property
    def devices(self) -> Sequence[str]:
        return self._group.devices

    async def call(self, rank: int, method: str, *arguments: Any) -> Any:
        while True:
            if mending := self._mending.get(rank):
                await asyncio.shield(mending)
            if rank in self.new and method not in _SELF_CONTAINED:
                raise Replaced
            try:
                result = await self._group.call(rank, method, *arguments)
            except Fault as fault:
                if self._mending.get(rank) is mending:  # else another call has met the same loss
                    self.new.add(rank)
                    self._mending[rank] = asyncio.create_task(self._replace(rank, fault))
                continue
            if method in _SETTING_UP:
                self._setup[rank][method] = arguments
            if method in _WORK or (method == "sample" and result):
                self._losses[rank] = 0
            return result

    async def _replace(self, rank: int, fault: Fault) -> None:
        """One that keeps dying before it has done any work is left to a new attempt, perhaps elsewhere."""
        while fault.kind == "lost_worker" and self._losses[rank] < _MOST_IN_A_ROW:
            self._losses[rank] += 1
            self._tell(fault)
            try:
                await self._group.restart(rank)
                for method, arguments in [*self._setup[rank].items()]:
                    await self._group.call(rank, method, *arguments)
            except Fault as another:
                fault = another
            except RlctlError as error:  # the last one started with the same settings
                fault = Fault(error.place, error.cause, "lost_worker")
            else:
                return self._tell(None)
        raise fault
