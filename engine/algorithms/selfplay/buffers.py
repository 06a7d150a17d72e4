"""The tasks that self-play remembers: a buffer for each type, the oldest first."""

from collections.abc import Iterable, Sequence
from typing import get_args

import msgspec
import numpy as np

from rlctl.config.schema.task_types import TaskType
from rlctl.engine.common.trajectory import keyed_bits
from rlctl.run.tasks import Task


def picked(tasks: Sequence[Task], count: int, *key: object) -> list[Task]:
    """At random by the key, and none twice."""
    return [tasks[index] for index in np.argsort(keyed_bits(len(tasks), *key), kind="stable")[:count]]


def _content(task: Task) -> tuple[str, ...]:
    return task.type, task.program, *task.inputs


class Buffers:
    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._tasks: dict[TaskType, dict[tuple[str, ...], Task]] = {type: {} for type in get_args(TaskType)}
        self._last = 0
        for task in tasks:
            self._tasks[task.type][_content(task)], self._last = task, max(self._last, task.number)

    def __contains__(self, task: Task) -> bool:
        return _content(task) in self._tasks[task.type]

    def of(self, *types: TaskType) -> list[Task]:
        """With no type, of all."""
        return [task for type in types or self._tasks for task in self._tasks[type].values()]

    def add(self, task: Task, most: int) -> Task:
        """Returns it with its number."""
        self._last += 1
        buffer = self._tasks[task.type]
        buffer[_content(task)] = task = msgspec.structs.replace(task, number=self._last)
        while len(buffer) > most:
            del buffer[next(iter(buffer))]
        return task

    def to_solve(self, type: TaskType, count: int, step: int, *key: object) -> list[Task]:
        """Those that this step added, the newest first, and then others at random. Too few are repeated."""
        tasks = self.of(type)
        newest = [task for task in reversed(tasks) if task.step == step]
        order = newest + picked(tasks[: len(tasks) - len(newest)], count, *key)
        return [order[index % len(order)] for index in range(count)]
