"""Puts a request's messages into one canonical form, for the chat template and for recognizing a history.

Clients echo a turn with other white space, with reserialized arguments, with ids of their own, or without its
reasoning. None of that makes another history.
"""

import hashlib
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import msgspec

from rlctl.engine.chat.messages import REASONING_KEYS, Message
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.endpoint.types import ChatMessage, ChatRequest, ToolCall


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=16).digest()


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Parse a call's arguments. Text that is not a JSON object becomes the only argument."""
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {"input": call.arguments}


def in_call_order(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Sort each turn's tool results by their calls, since parallel tools may finish in any order."""
    ordered: list[ChatMessage] = []
    for is_result, neighbors in groupby(messages, lambda message: message.role == "tool"):
        run = list(neighbors)
        if is_result and ordered:
            positions = {call.id: index for index, call in enumerate(ordered[-1].tool_calls)}
            run.sort(key=lambda result: positions.get(result.tool_call_id, len(positions)))
        ordered += run
    return ordered


def shown_tools(request: ChatRequest) -> list[dict[str, Any]]:
    return [] if request.tool_choice == "none" else request.tools


def with_message(history: bytes, message: ChatMessage) -> bytes:
    """Return the hash of a history with one more message."""
    if message.role != "assistant":
        return digest(history, message.role, message.content)
    calls = [(call.name, arguments_of(call)) for call in message.tool_calls]
    canonical_calls = msgspec.json.encode(calls, order="sorted") if calls else b""
    return digest(history, message.role, message.content.strip(), canonical_calls)


def histories(request: ChatRequest) -> list[bytes]:
    """Return a hash of each prefix of the conversation, from the tools alone to all of the messages."""
    hashes = [digest(shown_tools(request))]
    for message in request.messages:
        hashes.append(with_message(hashes[-1], message))
    return hashes


def escaped(value: Any, escape: Callable[[str], str]) -> Any:
    """Apply `escape` to every text in a JSON value."""
    if isinstance(value, dict):
        return {escape(name): escaped(inner, escape) for name, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner, escape) for inner in value]
    return escape(value) if isinstance(value, str) else value


def template_messages(messages: Sequence[ChatMessage], escape: Callable[[str], str]) -> Messages:
    """Convert messages to the form that chat templates take. Calls get ids that every template accepts."""
    converted: Messages = []
    calls: dict[str, Message] = {}
    for turn, message in enumerate(messages):
        entry: Message = {"role": message.role, "content": escape(message.content)}
        if message.reasoning:
            entry |= dict.fromkeys(REASONING_KEYS, escape(message.reasoning))
        for index, call in enumerate(message.tool_calls):
            function = escaped({"name": call.name, "arguments": arguments_of(call)}, escape)
            calls[call.id] = {"id": f"c{turn:05}{index:03}", "type": "function", "function": function}
            entry.setdefault("tool_calls", []).append(calls[call.id])
        if message.role == "tool" and message.tool_call_id in calls:
            answered = calls[message.tool_call_id]
            entry |= {"tool_call_id": answered["id"], "name": answered["function"]["name"]}
        converted.append(entry)
    return converted
