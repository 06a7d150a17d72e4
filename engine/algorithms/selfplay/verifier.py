"""Checks in the sandbox whether a proposal is a valid task, and whether an answer solves a task."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from rlctl.config.schema.task_types import TaskType
from rlctl.engine.data.selfplay.prompts import shown_pairs
from rlctl.engine.rewards.code import fenced_blocks
from rlctl.engine.sandbox.results import RunProgram, excerpt, mask_addresses
from rlctl.run.tasks import Task

T = TypeVar("T")
_PROBE = Path(__file__).with_name("probe.py").read_text()
_PYTHON = ("python", "py")
_ANSWER_BLOCKS = {"deduction": ("output",), "abduction": ("input",), "induction": _PYTHON}


class Invalid(Exception):
    """A proposal is not a valid task, or an answer is wrong. The message says why."""


class BadFormat(Invalid):
    """A completion lacks the blocks that it was asked for."""


class _Checked(NamedTuple):
    program: str
    inputs: list[str]
    outputs: list[str]


def _last_block(completion: str, *languages: str) -> str:
    texts = fenced_blocks(completion, *languages)
    if not texts:
        raise BadFormat(f"it has no {languages[0]} block")
    return texts[-1].strip()


class Verifier:
    """Every method may raise `Invalid` or `SandboxDown`."""

    def __init__(self, run: RunProgram) -> None:
        self._run = run

    async def _probe(self, kind: type[T], *call: Any) -> T:
        result = await self._run(_PROBE, json.dumps(call))
        try:
            value, error = msgspec.json.decode(result.stdout, type=tuple[Any, str | None])
            if error is None and not result.limit:
                return msgspec.convert(value, kind)
        except (msgspec.DecodeError, RecursionError):
            error = None
        raise Invalid(excerpt(mask_addresses(error or result.failure or "the program ended early")))

    async def _are_equal(self, outputs: list[str], expected: list[str]) -> bool:
        """Compare in a separate sandbox call, in which no program of the model's can read the answer."""
        return outputs == expected or await self._probe(bool, "equal", outputs, expected)

    async def as_helpers(self, tasks: Sequence[Task]) -> list[str]:
        return await self._probe(list[str], "as_helpers", [task.program for task in tasks])

    async def task(
        self, type: TaskType, program: str, inputs: list[str], helpers: list[str] | None, hint: str = ""
    ) -> Task:
        """Validate a program and its inputs. With `helpers=None`, the program is a stored one."""
        program, normalized, outputs = await self._probe(_Checked, "propose", program, helpers, inputs)
        if not len(inputs) == len(set(normalized)) == len(normalized) == len(outputs):
            raise Invalid("an input is given twice")
        if not await self._are_equal(outputs, await self._probe(list[str], "outputs", program, normalized)):
            raise Invalid("it gives another output the second time")
        return Task(
            type=type, program=program, inputs=normalized, outputs=outputs, hint=hint, composite=bool(helpers)
        )

    async def proposed(self, type: TaskType, completion: str, helpers: list[str]) -> Task:
        return await self.task(
            type, _last_block(completion, *_PYTHON), [_last_block(completion, "input")], helpers
        )

    async def proposed_inputs(self, completion: str, stored: Task, count: int) -> Task:
        inputs = [block.strip() for block in fenced_blocks(completion, "input")]
        if len(inputs) < count:
            raise BadFormat(f"it has {len(inputs)} input blocks, and not {count}")
        task = await self.task(
            "induction", stored.program, inputs[-count:], None, _last_block(completion, "hint")
        )
        return msgspec.structs.replace(task, composite=stored.composite)

    async def require_solved(self, task: Task, completion: str) -> None:
        answer = _last_block(completion, *_ANSWER_BLOCKS[task.type])
        first_hidden = shown_pairs(task)
        if task.type == "deduction":
            outputs = [answer]
        elif task.type == "abduction":
            outputs = await self._probe(list[str], "outputs", task.program, [answer])
        else:
            outputs = await self._probe(list[str], "outputs", answer, task.inputs[first_hidden:])
        if not await self._are_equal(outputs, task.outputs[first_hidden:]):
            raise Invalid(f"{', '.join(outputs):.200} is not {', '.join(task.outputs[first_hidden:]):.200}")
