"""Defines a tool-call format, and parses a model's turn into its text, reasoning and tool calls."""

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
    """A call cannot be parsed. The model is shown the message."""

    def __init__(self, cause: str, end: int = 0) -> None:
        super().__init__(cause)
        self.end = end
        """The text up to this position belongs to the call."""


class Format(NamedTuple):
    """The syntax of a model family's tool calls. Each file in `tool_formats/` defines one."""

    name: str
    start: re.Pattern[str]
    """Matches where a call begins. It is embedded in a larger pattern, so it may have no inline flags."""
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
    """Extract the parameter schemas from a list of tools in OpenAI's form."""
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: function.get("parameters") or {} for function in functions}


def parse_turn(completion: str, tool_format: Format, schemas: Schemas) -> Turn:
    """Split a completion whose thinking is in `<think>` tags.

    It is read from left to right, so a call inside the thinking is not a call, and a tag inside an
    argument is not a tag. A `</think>` that nothing opened turns everything before it into reasoning.
    """
    delimiters = re.compile(f"{OPEN}|{CLOSE}|{tool_format.start.pattern}", tool_format.start.flags)
    text: list[str] = []
    reasoning: list[str] = []
    calls: list[Call | MalformedCall] = []
    position = answer_start = 0
    while True:
        match = delimiters.search(completion, position)
        if not match:
            break
        text.append(completion[position : match.start()])
        if match[0] == OPEN:
            end = completion.find(CLOSE, match.end())
            end = len(completion) if end < 0 else end
            reasoning.append(completion[match.end() : end])
            position = answer_start = end + len(CLOSE)
        elif match[0] == CLOSE:
            reasoning.append(completion[answer_start : match.start()])
            text, calls = [], []
            position = answer_start = match.end()
        else:
            more_calls, position = _read_calls(match, tool_format, schemas)
            calls += more_calls
    text.append(completion[position:])
    return Turn("".join(text).strip(), "\n".join(part.strip() for part in reasoning).strip(), calls)


def _read_calls(
    start: re.Match[str], tool_format: Format, schemas: Schemas
) -> tuple[Sequence[Call | MalformedCall], int]:
    try:
        calls, end = tool_format.read(start, schemas)
    except CallSyntaxError as error:
        return _malformed(start.string, max(start.end(), error.end), tool_format, str(error))
    too_deep = MalformedCall(f"it is not valid JSON ({TOO_DEEP})")
    return [too_deep if _is_too_deep(call.arguments) else call for call in calls], end


def _malformed(text: str, position: int, tool_format: Format, cause: str) -> tuple[list[MalformedCall], int]:
    """Skip a malformed call, up to its closing mark, or else to the next call or the end of the turn."""
    next_call = tool_format.start.search(text, position)
    end = next_call.start() if next_call else len(text)
    if tool_format.closing:
        closing = text.find(tool_format.closing, position, end)
        if closing < 0:
            return [MalformedCall(NOT_CLOSED)], end
        end = closing + len(tool_format.closing)
    return [MalformedCall(cause)], end


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [
            inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)
        ]
    return bool(level)
