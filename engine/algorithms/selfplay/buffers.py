"""Self-play's task buffers: one for each task type, with the oldest task first."""

from collections.abc import Iterable, Sequence
from typing import get_args

import msgspec
import numpy as np

from rlctl.config.schema.task_types import TaskType
from rlctl.engine.common.trajectory import keyed_bits
from rlctl.run.tasks import Task


def draw_tasks(tasks: Sequence[Task], count: int, *key: object) -> list[Task]:
    """Draw tasks without replacement, with randomness that depends only on the key."""
    return [tasks[index] for index in np.argsort(keyed_bits(len(tasks), *key), kind="stable")[:count]]


def _content(task: Task) -> tuple[str, ...]:
    return task.type, task.program, *task.inputs


class Buffers:
    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._tasks: dict[TaskType, dict[tuple[str, ...], Task]] = {type: {} for type in get_args(TaskType)}
        self._last_number = 0
        for task in tasks:
            self._tasks[task.type][_content(task)] = task
            self._last_number = max(self._last_number, task.number)

    def __contains__(self, task: Task) -> bool:
        return _content(task) in self._tasks[task.type]

    def of(self, *types: TaskType) -> list[Task]:
        """Return the tasks of these types, or of all types if none is given."""
        return [task for type in types or self._tasks for task in self._tasks[type].values()]

    def add(self, task: Task, capacity: int) -> Task:
        """Number a task and store it, evicting the oldest tasks from a full buffer."""
        self._last_number += 1
        buffer = self._tasks[task.type]
        task = msgspec.structs.replace(task, number=self._last_number)
        buffer[_content(task)] = task
        while len(buffer) > capacity:
            del buffer[next(iter(buffer))]
        return task

    def to_solve(self, type: TaskType, count: int, step: int, *key: object) -> list[Task]:
        """Return this step's tasks, newest first, and then random others. Too few tasks are repeated."""
        tasks = self.of(type)
        newest = [task for task in reversed(tasks) if task.step == step]
        order = newest + draw_tasks(tasks[: len(tasks) - len(newest)], count, *key)
        return [order[index % len(order)] for index in range(count)]
