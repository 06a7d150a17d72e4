"""Turns the `input` of the Responses API into chat messages."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rlctl.engine.endpoint.shared_fields import Content, text_of
from rlctl.engine.endpoint.types import ChatMessage, ToolCall
from rlctl.engine.endpoint.validation import Name, Schema, parse, type_of

_ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")
_TEXT_TYPES = ("input_text", "output_text", "text")
# `encrypted_content` is this prefix and the plain reasoning. Of a streamed reasoning item, LangChain sends
# back only that field, and without its reasoning a message no longer matches what the model sampled.
REASONING_PREFIX = "rlctl:"


class _Item(Schema, kw_only=True):
    type: Any = None
    id: Any = None
    status: Any = None


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""

    ignored = frozenset({"name", "phase"})


class _FunctionCall(_Item):
    call_id: str
    name: Name
    arguments: str

    ignored = frozenset({"caller", "parsed_arguments"})
    neutral = {"async": (False,), "async_": (False,), "namespace": ()}


class _FunctionCallOutput(_Item):
    call_id: str
    output: Content

    ignored = frozenset({"caller", "name"})
    neutral = {"namespace": ()}


class _Reasoning(_Item):
    content: list[Any] = []
    summary: list[Any] = []
    encrypted_content: str = ""


@dataclass
class _Turn:
    """The items of one assistant message, which has at most one reasoning item and one message item."""

    reasoning: str = ""
    content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> ChatMessage:
        return ChatMessage("assistant", self.content or "", self.reasoning, tuple(self.tool_calls))


def read_input(items: str | list[Any]) -> list[ChatMessage]:
    """Return the messages. A response's output, sent back as input, gives the message that it came from."""
    if isinstance(items, str):
        return [ChatMessage("user", items)]
    entries: list[ChatMessage | _Turn] = []
    for index, item in enumerate(items):
        place = f"input[{index}]"
        match type_of(item, place, _ITEM_TYPES, default="message"):
            case "message":
                _add_message(entries, parse(_Message, item, place), place)
            case "function_call":
                call = parse(_FunctionCall, item, place)
                _current_turn(entries).tool_calls.append(ToolCall(call.call_id, call.name, call.arguments))
            case "function_call_output":
                output = parse(_FunctionCallOutput, item, place)
                text = text_of(output.output, f"{place}.output", _TEXT_TYPES)
                entries.append(ChatMessage("tool", text, tool_call_id=output.call_id))
            case "reasoning":
                entries.append(_Turn(_reasoning_text(parse(_Reasoning, item, place), place)))
    return [entry.message() if isinstance(entry, _Turn) else entry for entry in entries]


def _add_message(entries: list[ChatMessage | _Turn], message: _Message, place: str) -> None:
    text = text_of(message.content, f"{place}.content", _TEXT_TYPES)
    if message.role != "assistant":
        entries.append(ChatMessage("user" if message.role == "user" else "system", text))
        return
    turn = _current_turn(entries)
    if turn.content is None:
        turn.content = text
    else:
        entries.append(_Turn(content=text))


def _current_turn(entries: list[ChatMessage | _Turn]) -> _Turn:
    """Return the turn that `entries` ends with, after adding a turn if it ends otherwise."""
    if entries and isinstance(entries[-1], _Turn):
        return entries[-1]
    turn = _Turn()
    entries.append(turn)
    return turn


def _reasoning_text(item: _Reasoning, place: str) -> str:
    if item.content:
        return text_of(item.content, f"{place}.content", ("reasoning_text",))
    if item.encrypted_content.startswith(REASONING_PREFIX):
        return item.encrypted_content.removeprefix(REASONING_PREFIX)
    return text_of(item.summary, f"{place}.summary", ("summary_text",))
