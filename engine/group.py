"""A group of workers, as the driver sees it, and how to wait for many things at once."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
_GRADES_IN_HAND = 16


class Group(Protocol):
    size: int

    @property
    def pools(self) -> Mapping[str, "Group"]:
        """Of the trainers: the scorers that have devices of their own, by name."""

    async def call(self, rank: int, method: str, *arguments: Any) -> Any:
        """Run a method of a `Station`, or of a `Worker`, on one rank."""


async def together(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Results in the order of the calls. The first failure cancels the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as failures:
        error = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise error


async def on_all(workers: Group, method: str, *arguments: Any) -> list[Any]:
    return await together(workers.call(rank, method, *arguments) for rank in range(workers.size))


async def everywhere(workers: Group, method: str, *arguments: Any) -> list[Any]:
    """Also on the scorers' own devices. Returns the trainers' results."""
    return (await together(on_all(one, method, *arguments) for one in (workers, *workers.pools.values())))[0]


def holders(workers: Group, model: str) -> Group:
    return workers.pools.get(model, workers)


def grading(workers: Group) -> Callable[[str, Any], Awaitable[Any]]:
    """Has the holders of a reward model take turns. Few calls wait, since sampling queues behind them."""
    turns, room = itertools.count(), asyncio.Semaphore(_GRADES_IN_HAND * workers.size)

    async def grade(name: str, case: Any) -> Any:
        async with room:
            group = holders(workers, name)
            return await group.call(next(turns) % group.size, "grade", name, case)

    return grade
