"""The prompts of self-play's proposer and solver."""

from collections.abc import Sequence

from rlctl.config.schema.task_types import TaskType
from rlctl.engine.common.trajectory import Messages
from rlctl.run.tasks import Task

_AIMS = {"deduction": "work out the output", "abduction": "find an input from the output"}


def block(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def _user_prompt(*parts: str) -> Messages:
    return [{"role": "user", "content": "\n".join(filter(None, parts))}]


def proposer_prompt(type: TaskType, references: Sequence[Task], helpers: Sequence[str] = ()) -> Messages:
    """Build the prompt that asks for a new deduction or abduction task."""
    names = ", ".join(f"g_{index}" for index in range(len(helpers)))
    earlier = (f"{block('python', task.program)}\n{block('input', task.inputs[0])}" for task in references)
    return _user_prompt(
        "Earlier tasks:" if references else "",
        *earlier,
        f"f must call each of {names}, and not define them:" if helpers else "",
        *(block("python", helper) for helper in helpers),
        "Write a new task: one deterministic function f in a python block, and its arguments as literals in "
        f"an input block. It should be hard, but possible, to {_AIMS[type]}.",
    )


def input_proposer_prompt(program: str, count: int) -> Messages:
    return _user_prompt(
        block("python", program),
        f"Write {count} varied input blocks, each with arguments for f as literals, and then a hint block. "
        "It should be hard, but possible, to rebuild f from the results and the hint.",
    )


def shown_pairs(task: Task) -> int:
    return len(task.inputs) // 2


def solver_prompt(task: Task) -> Messages:
    if task.type == "deduction":
        question = f"What does f({task.inputs[0]}) return? Answer in an output block."
        return _user_prompt(block("python", task.program), question)
    if task.type == "abduction":
        question = f"Which arguments make f return {task.outputs[0]}? Answer in an input block."
        return _user_prompt(block("python", task.program), question)
    pairs = list(zip(task.inputs, task.outputs, strict=True))[: shown_pairs(task)]
    return _user_prompt(
        *(f"f({given}) == {result}" for given, result in pairs),
        f"Hint: {task.hint}" if task.hint else "",
        "Write f in a python block.",
    )
