"""Self-play's tasks, as a run stores them and as readers get them."""

import msgspec

from rlctl.config.schema.task_types import TaskType
from rlctl.errors import too_new

FORMAT = 1


class Task(msgspec.Struct, frozen=True, kw_only=True):
    number: int = 0
    """Its place among all that have entered the run's buffers, from 1."""
    type: TaskType
    program: str
    """It defines `f`."""
    inputs: list[str]
    """Each is the arguments of one call, as Python literals. Only induction has several."""
    outputs: list[str]
    """What running the program gave."""
    hint: str = ""
    step: int = 0
    """The one that proposed it; 0 for a seed."""
    solve_rate: float | None = None
    """When it was proposed."""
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
