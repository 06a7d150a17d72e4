"""Defines the tasks of self-play, as a run stores them and as clients get them."""

import msgspec

from rlctl.config.schema.task_types import TaskType
from rlctl.errors import too_new

FORMAT = 1


class Task(msgspec.Struct, frozen=True, kw_only=True):
    number: int = 0
    """The task's position among all that have entered the run's buffers, from 1."""
    type: TaskType
    program: str
    """Python source that defines `f`."""
    inputs: list[str]
    """The arguments of each call, as Python literals. Only induction has several calls."""
    outputs: list[str]
    """The result of each call."""
    hint: str = ""
    step: int = 0
    """The step that proposed the task, or 0 for a seed task."""
    solve_rate: float | None = None
    """The solve rate when the task was proposed."""
    composite: bool = False


class _File(msgspec.Struct):
    tasks: list[Task] = []
    format: int = FORMAT


def pack(tasks: list[Task]) -> bytes:
    return msgspec.json.encode(_File(tasks))


def unpack(data: bytes) -> list[Task]:
    if msgspec.json.decode(data, type=dict[str, msgspec.Raw]).get("format") != msgspec.Raw(b"%d" % FORMAT):
        raise too_new("the file of tasks")
    return msgspec.json.decode(data, type=_File).tasks
