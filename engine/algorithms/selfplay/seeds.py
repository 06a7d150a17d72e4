"""The tasks that self-play starts from. `check` validates the tasks of a file like any proposal."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.task_types import TaskType
from rlctl.engine.algorithms.selfplay.buffers import Buffers
from rlctl.engine.algorithms.selfplay.verifier import Invalid, Verifier
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.data.cells import parse_structure
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.engine.sandbox.results import SandboxDown
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput
from rlctl.run.plan import DroppedRows
from rlctl.run.tasks import Task

KEY = "algorithm.seed_tasks"
_PLACES_SHOWN = 5
_COLUMNS = ("program", "snippet", "inputs", "input", "imports", "hint", "message", "type")
_IDENTITY = "def f(x):\n    return x"
_VALUES = ["7", "'word'", "[1, 2]", "-3"]


class _Seed(NamedTuple):
    place: str
    types: list[TaskType]
    program: str
    inputs: list[str]
    hint: str


def identity(type: TaskType) -> Task:
    values = _VALUES if type == "induction" else _VALUES[:1]
    return Task(type=type, program=_IDENTITY, inputs=values, outputs=values)


def _first(row: Row, *names: str) -> Any:
    """Return the first of these columns that has a value. The later names are Absolute Zero's."""
    return next((value for value in map(row.get, names) if value not in (None, "")), None)


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _list(row: Row, name: str) -> Any:
    """Read a column that may hold a list, which a table's cell has as text."""
    value = _first(row, name)
    parsed = parse_structure(value) if isinstance(value, str) else None
    return parsed if _is_string_list(parsed) else value


def _read(row: Row) -> _Seed:
    program = _first(row, "program", "snippet")
    inputs = _list(row, "inputs") or _first(row, "input")
    inputs = [inputs] if isinstance(inputs, str) else inputs
    imports = _list(row, "imports") or []
    hint = _first(row, "hint", "message") or ""
    has_lists = _is_string_list(inputs) and _is_string_list(imports)
    if not (has_lists and inputs and isinstance(program, str) and isinstance(hint, str)):
        raise BadInput(row.place, "it is no task", "Give `program`, and `input` or a list `inputs`, as text.")
    fitting: list[TaskType] = ["induction"] if len(inputs) > 1 else ["deduction", "abduction"]
    type = row.label("type")
    if type and type not in fitting:
        fix = f"With {len(inputs)} of them, it can be {' or '.join(fitting)}."
        raise BadInput(row.place, f"the type {type!r:.40} does not fit its inputs", fix)
    types = [name for name in fitting if name == type] or fitting
    return _Seed(row.place, types, "\n".join([*imports, program]), inputs, hint)


def load_seed_tasks(
    recipe: Recipe, sources: list[DataSource], fits: Callable[[Task], bool]
) -> tuple[list[Task], list[DroppedRows]]:
    """Return the valid seed tasks, and what was dropped. An empty buffer gets the identity function."""
    settings = recipe.algorithm
    assert isinstance(settings, SelfPlaySettings)
    seeds = [_read(row) for source in sources for row in reader.read(source, _COLUMNS)]

    async def validate(verifier: Verifier, seed: _Seed) -> Task | str:
        helpers: list[str] | None = None if _is_composite(seed.program) else []  # it includes its helpers
        try:
            task = await verifier.task(seed.types[0], seed.program, seed.inputs, helpers, seed.hint)
        except Invalid as error:
            return str(error)
        return task if fits(task) else "it is longer than data.max_prompt_tokens"

    with closing(SandboxService(recipe.sandbox)) as sandbox:
        try:
            results = asyncio.run(gather_or_cancel(validate(Verifier(sandbox.run), seed) for seed in seeds))
        except SandboxDown as error:
            raise BadInput("sandbox", f"it is down: {error}", "Try again.") from None
    buffers = Buffers()
    invalid = []
    for seed, result in zip(seeds, results, strict=True):
        if isinstance(result, str):
            invalid.append(f"{seed.place} ({result})")
            continue
        for type in seed.types:
            task = replace(result, type=type, composite=_is_composite(result.program))
            if task not in buffers:
                buffers.add(task, settings.buffer_tasks)
    if sources and len(invalid) == len(seeds):
        raise BadInput(KEY, f"it has no valid task. {' '.join(invalid[:1])}".strip(), "Fix the file.")
    for type in get_args(TaskType):
        if not buffers.of(type):
            buffers.add(identity(type), 1)
    return buffers.of(), [
        DroppedRows(KEY, "invalid", len(invalid), invalid[:_PLACES_SHOWN])
    ] if invalid else []


def _is_composite(program: str) -> bool:
    return "def g_0(" in program
