"""A group of like workers, one for each rank, as the driver calls them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, cast

from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.workers.rpc import Call, Method, P, R


class WorkerGroup(ABC):
    size: int

    @abstractmethod
    async def send(self, rank: int, call: Call) -> Any:
        """Carry a call to a worker and return its result. Callers use the typed methods below."""

    async def call(self, rank: int, method: Method[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, await self.send(rank, Call.of(method, *args, **kwargs)))

    async def call_ranks(
        self, ranks: Iterable[int], method: Method[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Make the same call on several ranks at once, and return the results in the order of `ranks`."""
        return await gather_or_cancel(self.call(rank, method, *args, **kwargs) for rank in ranks)

    async def call_all(self, method: Method[P, R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        return await self.call_ranks(range(self.size), method, *args, **kwargs)


class TrainerGroup(WorkerGroup):
    """The group of the role `trainer`. In an evaluation its workers only generate and score."""

    @property
    @abstractmethod
    def devices(self) -> Sequence[str]:
        """Each rank's device, as its node names the device."""


def visible_devices(devices: Iterable[str]) -> str:
    """Format a variable of `resources.VISIBLE`. CANN finds no NPU unless the numbers ascend."""
    return ",".join(sorted(devices, key=lambda name: (len(name), name)))


def display_role(role: str) -> str:
    """Return a role's name in logs, events and file names."""
    return "sampler" if role == "policy" else role
