"""The tasks that self-play starts from. Those of a file are run like any proposal, at the check."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import Any, get_args

from msgspec.structs import replace

from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.task_types import TaskType
from rlctl.engine.algorithms.selfplay.buffers import Buffers
from rlctl.engine.algorithms.selfplay.referee import Invalid, Referee
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.data.cells import structure
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.engine.sandbox.results import SandboxDown
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput
from rlctl.run.plan import Dropped
from rlctl.run.tasks import Task

KEY, _PLACES_SHOWN = "algorithm.seed_tasks", 5
_COLUMNS = ("program", "snippet", "inputs", "input", "imports", "hint", "message", "type")
_IDENTITY = "def f(x):\n    return x"
_VALUES = ["7", "'word'", "[1, 2]", "-3"]


def identity(type: TaskType) -> Task:
    values = _VALUES if type == "induction" else _VALUES[:1]
    return Task(type=type, program=_IDENTITY, inputs=values, outputs=values)


def _first(row: Row, *names: str) -> Any:
    """The later names are those of Absolute Zero's files."""
    return next((value for value in map(row.get, names) if value not in (None, "")), None)


def _list(row: Row, name: str) -> Any:
    """In a table's cell, a list is written out as text."""
    value = _first(row, name)
    found = structure(value) if isinstance(value, str) else None
    return found if isinstance(found, list) and all(isinstance(one, str) for one in found) else value


def _read(row: Row) -> tuple[list[TaskType], str, list[str], str]:
    program, inputs = _first(row, "program", "snippet"), _list(row, "inputs") or _first(row, "input")
    inputs = [inputs] if isinstance(inputs, str) else inputs
    imports, hint = _list(row, "imports") or [], _first(row, "hint", "message") or ""
    lists = all(
        isinstance(one, list) and all(isinstance(item, str) for item in one) for one in (inputs, imports)
    )
    if not (lists and inputs and isinstance(program, str) and isinstance(hint, str)):
        raise BadInput(row.place, "it is no task", "Give `program`, and `input` or a list `inputs`, as text.")
    fitting: list[TaskType] = ["induction"] if len(inputs) > 1 else ["deduction", "abduction"]
    if (type := row.label("type") or None) not in (None, *fitting):
        fix = f"With {len(inputs)} of them, it can be {' or '.join(fitting)}."
        raise BadInput(row.place, f"the type {type!r:.40} does not fit its inputs", fix)
    return [type] if type else fitting, "\n".join([*imports, program]), inputs, hint


def gather(
    recipe: Recipe, sources: list[DataSource], fits: Callable[[Task], bool]
) -> tuple[list[Task], list[Dropped]]:
    """A buffer that the file leaves empty gets the identity function."""
    settings, buffers, faults = recipe.algorithm, Buffers(), list[str]()
    assert isinstance(settings, SelfPlaySettings)
    rows = [(row.place, _read(row)) for source in sources for row in reader.read(source, _COLUMNS)]

    async def check(
        referee: Referee, type: TaskType, program: str, inputs: list[str], hint: str
    ) -> Task | str:
        try:
            # Only a composite task's own file has its helpers.
            task = await referee.task(type, program, inputs, None if "def g_0(" in program else [], hint)
        except Invalid as fault:
            return str(fault)
        return task if fits(task) else "it is longer than data.max_prompt_tokens"

    with closing(SandboxService(recipe.sandbox)) as sandbox:
        checks = (check(Referee(sandbox.run), types[0], *rest) for _, (types, *rest) in rows)  # type: ignore[arg-type]
        try:
            found = asyncio.run(gather_or_cancel(checks))
        except SandboxDown as error:
            raise BadInput("sandbox", f"it is down: {error}", "Try again.") from None
    for (place, (types, *_)), task in zip(rows, found, strict=True):
        if isinstance(task, str):
            faults.append(f"{place} ({task})")
            continue
        for type in types:
            one = replace(task, type=type, composite="def g_0(" in task.program)
            if one not in buffers:
                buffers.add(one, settings.buffer_tasks)
    if sources and len(faults) == len(rows):
        raise BadInput(KEY, f"it has no valid task. {' '.join(faults[:1])}".strip(), "Mend the file.")
    for type in get_args(TaskType):
        if not buffers.of(type):
            buffers.add(identity(type), 1)
    return buffers.of(), [Dropped(KEY, "invalid", len(faults), faults[:_PLACES_SHOWN])] * bool(faults)
