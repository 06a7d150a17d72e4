"""The parts of a chat message on which templates differ: reasoning, prefills and tool calls."""

import json
from typing import Any, NamedTuple

from rlctl.engine.common.trajectory import Messages


class NotRenderedError(Exception):
    """The chat template would leave out a part of a row, so the row is refused."""

    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = cause, fix


Message = dict[str, Any]
Tools = list[Any] | None

SENTINEL = "rlctl-mark"
"""A text that is put into a probe message, to find where the template renders that message."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Each template reads one of these, so a message has its reasoning under all of them."""

PREFILL = "prefix"
"""True in an assistant's message that the completion continues, as in Mistral's and DeepSeek's APIs."""


class CallStyle(NamedTuple):
    """How a template takes a message with tool calls. Most take the first of `CALL_STYLES`."""

    arguments_as_json: bool
    empty_content: str | None

    def apply(self, message: Message) -> Message:
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if self.arguments_as_json:
                arguments = json.dumps(arguments, ensure_ascii=False, default=str)
            calls.append(with_arguments(call, arguments))
        return message | {"content": message["content"] or self.empty_content, "tool_calls": calls}


CALL_STYLES = [CallStyle(as_json, empty) for as_json in (False, True) for empty in ("", None)]


def with_arguments(call: Message, arguments: Any) -> Message:
    return call | {"function": call["function"] | {"arguments": arguments}}


def with_prefills_joined(messages: Messages) -> Messages:
    """Merge each prefill with the completion that continues it, into one turn."""
    joined: Messages = []
    for message in messages:
        if joined and joined[-1].get(PREFILL) and message["role"] == "assistant":
            prefill = {name: value for name, value in joined.pop().items() if name != PREFILL}
            joined.append(prefill | message | {"content": prefill["content"] + (message["content"] or "")})
        else:
            joined.append(message)
    return joined
