"""A group of workers, as the driver sees it, and how to wait for many things at once."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Group(Protocol):
    size: int

    async def call(self, rank: int, method: str, *arguments: Any) -> Any:
        """Run a method of `worker.Worker` on one rank."""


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
