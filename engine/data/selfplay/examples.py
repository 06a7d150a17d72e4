"""Generated examples of each role and task type, which teach a small model the format of self-play."""

import operator
from collections.abc import Callable
from typing import Any, get_args

from rlctl.config.schema.task_types import TaskType
from rlctl.engine.common.trajectory import keyed_bits
from rlctl.engine.data.selfplay import prompts
from rlctl.engine.data.selfplay.prompts import block
from rlctl.run.tasks import Task

_FORMS: list[tuple[str, str, Callable[[int, int], int]]] = [
    ("x + {}", "It adds.", operator.add),
    ("x - {}", "It subtracts.", operator.sub),
    ("x * {}", "It multiplies.", operator.mul),
    ("max(x, {})", "It takes the larger.", max),
    ("min(x, {})", "It takes the smaller.", min),
]


def _task(type: TaskType, *key: object) -> Task:
    form, constant, first, step = keyed_bits(4, "lesson", *key).tolist()
    body, hint, function = _FORMS[form % len(_FORMS)]
    constant = 1 + constant % 4
    inputs = [1 + first % 6]
    if type == "induction":
        inputs.append(2 + first % 6 + step % 3)
    return Task(
        type=type,
        program=f"def f(x):\n    return {body.format(constant)}",
        inputs=[str(value) for value in inputs],
        outputs=[str(function(value, constant)) for value in inputs],
        hint=hint,
    )


def examples(count: int) -> list[dict[str, Any]]:
    """Generate SFT rows. A proposer is shown one earlier task, and an induction task has two inputs."""
    rows = []
    for index in range(count):
        type = get_args(TaskType)[index % 3]
        task = _task(type, index)
        program = block("python", task.program)
        inputs = [block("input", value) for value in task.inputs]
        if index % 2:
            answers = {"deduction": block("output", task.outputs[0]), "abduction": inputs[0]}
            messages, blocks = prompts.solver_prompt(task), [answers.get(type, program)]
        elif type == "induction":
            messages, blocks = (
                prompts.input_proposer_prompt(task.program, 2),
                [*inputs, block("hint", task.hint)],
            )
        else:
            messages, blocks = (
                prompts.proposer_prompt(type, [_task(type, index, "earlier")]),
                [program, *inputs],
            )
        rows.append({"messages": messages, "response": "\n".join(blocks)})
    return rows
