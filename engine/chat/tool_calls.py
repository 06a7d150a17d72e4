"""Tool calls, what a tool-call format consists of, and the parse of one of the model's turns."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlctl.text.thinking import CLOSE, OPEN

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's parameters, by the tool's name."""

MAX_DEPTH = 64
TOO_DEEP = "too deep or too long"
NOT_CLOSED = "it is not closed"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""
    """The id that the model wrote, in the formats that have one."""


class MalformedCall(NamedTuple):
    cause: str


class CallSyntaxError(Exception):
    """Why a call cannot be read. The model is told the message."""

    def __init__(self, cause: str, end: int = 0) -> None:
        super().__init__(cause)
        self.end = end
        """The text up to this position belongs to the call."""


class Format(NamedTuple):
    """A syntax of tool calls."""

    name: str
    start: re.Pattern[str]
    """Matches where a call begins."""
    read: Callable[[re.Match[str], Schemas], tuple[list[Call], int]]
    """Reads the calls at a match of `start`, and returns them and their end. Raises CallSyntaxError."""
    closing: str = ""
    """The mark that ends a call, at which a malformed call ends too."""
    marks: tuple[str, ...] = ()
    """The strings of a call that may be special tokens, and that rewards should see."""
    stop_marks: tuple[str, ...] = ()
    """The tokens with which the model ends a turn of calls, where that is not its usual stop token."""
    result_mark: str = ""
    """The stop token that also opens the results, so that they need it even if the model wrote another."""
    history_mark: str = ""
    """What the template writes in place of the stop token when a turn is no longer the last."""


class Turn(NamedTuple):
    text: str
    """What the model said outside its reasoning and its calls."""
    reasoning: str
    calls: list[Call | MalformedCall]


def parameter_schemas(tools: Sequence[Mapping[str, Any]]) -> Schemas:
    """From a list of tools in OpenAI's form."""
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: function.get("parameters") or {} for function in functions}


def parse_turn(completion: str, syntax: Format, schemas: Schemas) -> Turn:
    """Split a completion whose thinking is in `<think>` tags.

    It is read from left to right, so a call inside the thinking is no call, and a tag inside an argument
    is no tag. A `</think>` that nothing opened makes all before it reasoning.
    """
    landmarks = re.compile(f"{OPEN}|{CLOSE}|{syntax.start.pattern}", syntax.start.flags)
    text: list[str] = []
    reasoning: list[str] = []
    calls: list[Call | MalformedCall] = []
    position = answer_start = 0
    while found := landmarks.search(completion, position):
        text.append(completion[position : found.start()])
        if found[0] == OPEN:
            end = completion.find(CLOSE, found.end())
            end = len(completion) if end < 0 else end
            reasoning.append(completion[found.end() : end])
            position = answer_start = end + len(CLOSE)
        elif found[0] == CLOSE:
            reasoning.append(completion[answer_start : found.start()])
            text, calls = [], []
            position = answer_start = found.end()
        else:
            more_calls, position = _read_calls(found, syntax, schemas)
            calls += more_calls
    text.append(completion[position:])
    return Turn("".join(text).strip(), "\n".join(part.strip() for part in reasoning).strip(), calls)


def _read_calls(
    start: re.Match[str], syntax: Format, schemas: Schemas
) -> tuple[Sequence[Call | MalformedCall], int]:
    try:
        calls, end = syntax.read(start, schemas)
    except CallSyntaxError as error:
        return _malformed(start.string, max(start.end(), error.end), syntax, str(error))
    too_deep = MalformedCall(f"it is not valid JSON ({TOO_DEEP})")
    return [too_deep if _is_too_deep(call.arguments) else call for call in calls], end


def _malformed(text: str, position: int, syntax: Format, cause: str) -> tuple[list[MalformedCall], int]:
    """A malformed call reaches to its closing mark, or else to the next call or the end of the turn."""
    next_call = syntax.start.search(text, position)
    end = next_call.start() if next_call else len(text)
    if syntax.closing:
        closing = text.find(syntax.closing, position, end)
        if closing < 0:
            return [MalformedCall(NOT_CLOSED)], end
        end = closing + len(syntax.closing)
    return [MalformedCall(cause)], end


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [
            inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)
        ]
    return bool(level)
