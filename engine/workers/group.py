"""A group of workers, as the driver sees it, and how to wait for many things at once."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rlctl.engine.workers.pools import Pool
from rlctl.engine.common.concurrency import gather_or_cancel

_GRADES_IN_HAND = 16


def ascending(devices: Iterable[str]) -> str:
    """For a variable of `resources.VISIBLE`. CANN finds no NPU if they are in another order."""
    return ",".join(sorted(devices, key=lambda name: (len(name), name)))


def title(role: str) -> str:
    """What people are told that a trainer, or a worker of a pool, is."""
    return "sampler" if role == "policy" else role


class WorkerGroup(Protocol):
    size: int

    @property
    def pools(self) -> Mapping[str, "Pool"]:
        """Of the trainers: those of `Recipe.pools`."""

    @property
    def devices(self) -> Sequence[str]:
        """Each rank's, as its node names it."""

    async def call(self, rank: int, method: str, *arguments: Any) -> Any:
        """Run a method of a `Station`, or of a `Worker`, on one rank."""


async def on_all(workers: WorkerGroup, method: str, *arguments: Any) -> list[Any]:
    return await gather_or_cancel(workers.call(rank, method, *arguments) for rank in range(workers.size))


async def everywhere(workers: WorkerGroup, method: str, *arguments: Any) -> list[Any]:
    """Also in the pools. Returns the trainers' results."""
    return (
        await gather_or_cancel(on_all(one, method, *arguments) for one in (workers, *workers.pools.values()))
    )[0]


async def load_models(workers: WorkerGroup, guests: Sequence[str], *arguments: Any) -> list[Any]:
    """Like `everywhere`. `guests` are pools with no devices: they size up the trainers' afterwards."""
    own = [pool for name, pool in workers.pools.items() if name not in guests]
    loaded, *_ = await gather_or_cancel(on_all(one, "load_models", *arguments) for one in (workers, *own))
    for pool in (workers.pools[name] for name in guests):
        await on_all(workers, "step_aside")
        width = workers.size // pool.size
        lent = [ascending(workers.devices[rank * width :][:width]) for rank in range(pool.size)]
        await gather_or_cancel(pool.call(rank, "borrow", devices) for rank, devices in enumerate(lent))
        await on_all(pool, "load_models", *arguments)
    return loaded


def holders(workers: WorkerGroup, model: str) -> WorkerGroup:
    """The policy that scores and trains is the trainers', whatever samples."""
    return workers if model == "policy" else workers.pools.get(model, workers)


def grading(workers: WorkerGroup) -> Callable[[str, Any], Awaitable[Any]]:
    """Has the holders of a reward model take turns. Few calls wait, since sampling queues behind them."""
    turns, room = itertools.count(), asyncio.Semaphore(_GRADES_IN_HAND * workers.size)

    async def grade(name: str, case: Any) -> Any:
        async with room:
            group = holders(workers, name)
            return await group.call(next(turns) % group.size, "grade", name, case)

    return grade
