"""Whether a proposal is a valid task, and whether an answer solves one. All of it is found in the sandbox."""

import json
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from rlctl.config.schema.task_types import TaskType
from rlctl.engine.data.selfplay.prompts import shown_pairs
from rlctl.engine.rewards.code import blocks
from rlctl.engine.sandbox.results import Result, excerpt, steady
from rlctl.run.tasks import Task

T = TypeVar("T")
_PROBE = Path(__file__).with_name("probe.py").read_text()
_PYTHON = ("python", "py")
_ANSWERS = {"deduction": ("output",), "abduction": ("input",), "induction": _PYTHON}


class Invalid(Exception):
    """Why a proposal is no task, or an answer is wrong."""


class BadFormat(Invalid):
    """A reply lacks the blocks that it was asked for."""


class _Checked(NamedTuple):
    program: str
    inputs: list[str]
    outputs: list[str]


def _last(reply: str, *marks: str) -> str:
    if not (found := blocks(reply, *marks)):
        raise BadFormat(f"it has no {marks[0]} block")
    return found[-1].strip()


class Referee:
    """Its methods raise Invalid, and SandboxDown."""

    def __init__(self, run: Callable[[str, str], Awaitable[Result]]) -> None:
        self._run = run

    async def _ask(self, kind: type[T], *question: Any) -> T:
        result = await self._run(_PROBE, json.dumps(question))
        try:
            value, fault = msgspec.json.decode(result.stdout, type=tuple[Any, str | None])
            if fault is None and not result.limit:
                return msgspec.convert(value, kind)
        except (msgspec.DecodeError, RecursionError):
            fault = None
        raise Invalid(excerpt(steady(fault or result.trouble or "the program ended early")))

    async def _are_equal(self, these: list[str], those: list[str]) -> bool:
        """In a run of its own, in which no program can look at the answer."""
        return these == those or await self._ask(bool, "equal", these, those)

    async def as_helpers(self, tasks: Sequence[Task]) -> list[str]:
        return await self._ask(list[str], "as_helpers", [task.program for task in tasks])

    async def task(
        self, type: TaskType, program: str, inputs: list[str], helpers: list[str] | None, hint: str = ""
    ) -> Task:
        """With no list of helpers, the program is a stored one."""
        program, tidy, outputs = await self._ask(_Checked, "propose", program, helpers, inputs)
        if not len(inputs) == len(set(tidy)) == len(tidy) == len(outputs):
            raise Invalid("an input is given twice")
        if not await self._are_equal(outputs, await self._ask(list[str], "outputs", program, tidy)):
            raise Invalid("it gives another output the second time")
        return Task(
            type=type, program=program, inputs=tidy, outputs=outputs, hint=hint, composite=bool(helpers)
        )

    async def proposed(self, type: TaskType, reply: str, helpers: list[str]) -> Task:
        return await self.task(type, _last(reply, *_PYTHON), [_last(reply, "input")], helpers)

    async def proposed_inputs(self, reply: str, stored: Task, count: int) -> Task:
        if len(inputs := [one.strip() for one in blocks(reply, "input")]) < count:
            raise BadFormat(f"it has {len(inputs)} input blocks, and not {count}")
        task = await self.task("induction", stored.program, inputs[-count:], None, _last(reply, "hint"))
        return msgspec.structs.replace(task, composite=stored.composite)

    async def require_solved(self, task: Task, reply: str) -> None:
        answer, first = _last(reply, *_ANSWERS[task.type]), shown_pairs(task)
        if task.type == "deduction":
            got = [answer]
        elif task.type == "abduction":
            got = await self._ask(list[str], "outputs", task.program, [answer])
        else:
            got = await self._ask(list[str], "outputs", answer, task.inputs[first:])
        if not await self._are_equal(got, task.outputs[first:]):
            raise Invalid(f"{', '.join(got):.200} is not {', '.join(task.outputs[first:]):.200}")
