"""Normalizes other trainers' chat messages (ShareGPT, ms-swift, OpenAI) to the form that templates read."""

import json
import unicodedata
from typing import Any

from rlctl.engine.chat.messages import PREFILL, REASONING_KEYS, Message
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import media
from rlctl.engine.data.cells import parse_structure
from rlctl.engine.data.readers.rows import Row
from rlctl.errors import BadInput

_CALL_ROLE = "tool_call"
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant")
ROLES |= dict.fromkeys(("function_call", "tool_call"), _CALL_ROLE)
ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_TRAIN_KEYS = ("train", "training")
_LOSS_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", *_TRAIN_KEYS)
_PARTIAL_LOSS_KEYS = ("train_detail", "training_detail", "reasoning_training_detail")
_FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def normalize(row: Row, key: str, turns: list[Message]) -> Messages:
    """Normalize a conversation. A tool call in a message of its own, as in ms-swift, joins its turn."""
    messages: Messages = []
    for turn in turns:
        message = _normalize_message(row, key, turn)
        if message["role"] != _CALL_ROLE:
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant":
            earlier = messages[-1]
            if _loss_flags(message) and _has_loss(message) != _has_loss(earlier):
                cause = f"column {key!r} marks a tool call and the rest of its turn differently for the loss"
                raise BadInput(row.place, cause, "Give both the same mark.")
            earlier["tool_calls"] = [*earlier.get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message | {"role": "assistant"})
    return messages


def _normalize_message(row: Row, key: str, turn: Message) -> Message:
    message = {name: value for name, value in turn.items() if value is not None}
    if "role" not in message and "from" in message and "value" in turn:
        if _normalize_role(str(turn["from"])) not in ROLES:
            cause = f"column {key!r} has a turn from {turn['from']!r:.40}"
            raise BadInput(row.place, cause, f"Use one of: {', '.join(ROLES)}.")
        message = {"role": message.pop("from"), "content": message.pop("value", None)} | message
    role = message.get("role")
    if isinstance(role, str):
        message["role"] = ROLES.get(role) or ROLES.get(_normalize_role(role), role)
    if len(message) == 2 and role in ("system", "user", "assistant") and type(turn.get("content")) is str:
        return message  # the common case, with nothing to normalize

    calls = _normalize_calls(row, key, message.pop("tool_calls", []))
    calls += _normalize_calls(row, key, message.pop("function_call", []))
    content = message.get("content")
    if message.get("role") == _CALL_ROLE:
        calls += _normalize_calls(row, key, content)
        message["content"] = ""
    elif isinstance(content, list) and content and all(map(_is_part, content)):
        message["content"], reasoning, part_calls = _from_parts(row, key, content)
        if reasoning:
            message[REASONING_KEYS[0]] = reasoning
        calls += part_calls
    elif message.get("role") == "tool" and not isinstance(content, str | None):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    if calls:
        message |= {"content": message.get("content") or "", "tool_calls": calls}
    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
        cause = f"column {key!r} has a message without a 'role' and a text 'content'"
        raise BadInput(row.place, cause, "Fix or remove the row.")
    if message["role"] == _CALL_ROLE and not calls:
        raise _bad_call(row, key, "names no function")

    reasonings = {message.pop(name) for name in REASONING_KEYS if isinstance(message.get(name), str)} - {""}
    if len(reasonings) > 1 or any(message.get(name) for name in REASONING_KEYS):
        cause = f"column {key!r} has a message whose reasoning is not one text"
        raise BadInput(row.place, cause, "Give it as text, in 'reasoning_content' alone.")
    return message | dict.fromkeys(REASONING_KEYS, reasonings.pop()) if reasonings else message


def _normalize_role(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip(" .:").lower()


def _is_part(item: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "reasoning", "thinking", _CALL_ROLE)
    return isinstance(item, dict) and (item.get("type") in kinds or bool(media.kind_of_part(item)))


def _from_parts(row: Row, key: str, parts: list[Message]) -> tuple[str, str, list[Message]]:
    """Split a list of content parts into the text, the reasoning and the tool calls."""
    text = reasoning = ""
    calls = []
    for part in parts:
        if kind := media.kind_of_part(part):
            raise media.refusal(row, f"column {key!r} has a message with {kind}")
        value = next((part[name] for name in ("text", "value", part["type"]) if name in part), None)
        if part["type"] == _CALL_ROLE:
            calls += _normalize_calls(row, key, value)
        elif not isinstance(value, str):
            raise BadInput(row.place, f"column {key!r} has a content part with no text", "Fix the row.")
        elif part["type"] in REASONING_KEYS:
            reasoning += value
        else:
            text += value
    return text, reasoning, calls


def _normalize_calls(row: Row, key: str, value: Any) -> list[Message]:
    """Read one call or a list, flat or under `function`, parsed or as JSON. Arguments become an object."""
    if isinstance(value, str):
        value = parse_structure(value) if value.strip() else []
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _bad_call(row, key, "names no function")
        arguments = function.get("arguments", function.get("parameters"))
        if isinstance(arguments, str):
            arguments = parse_structure(arguments) if arguments.strip() else {}
        elif arguments is None:
            arguments = {}
        if not isinstance(arguments, dict):
            raise _bad_call(row, key, f"gives {function['name']!r:.60} arguments that are not a JSON object")
        normalized = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append({"id": call["id"]} | normalized if call.get("id") else normalized)
    return calls


def _bad_call(row: Row, key: str, cause: str) -> BadInput:
    fix = 'Write it as {"name": ..., "arguments": {...}}.'
    return BadInput(row.place, f"column {key!r} has a tool call that {cause}", fix)


def _loss_flags(message: Message) -> dict[str, bool | None]:
    """Return the message's loss flags. None stands for a value that is neither on nor off."""
    return {name: _FLAG_VALUES.get(str(message[name]).lower()) for name in _LOSS_KEYS if name in message}


def _has_loss(message: Message) -> bool:
    return all(_loss_flags(message).values())


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get(PREFILL) and _has_loss(message)


def require_whole_turns(row: Row, key: str, messages: Messages) -> None:
    """Refuse the flags that ask for anything but training on an assistant's turn or skipping it."""
    for message in messages:
        flags = _loss_flags(message)
        unsupported = [name for name in _PARTIAL_LOSS_KEYS if message.get(name)]
        if message["role"] == "assistant":
            unsupported += [name for name, value in flags.items() if value is None]
        else:
            unsupported += [name for name in _TRAIN_KEYS if flags.get(name)]
        if unsupported:
            mark = f"{unsupported[0]!r}: {message[unsupported[0]]!r:.60}"
            cause = f"column {key!r} has a turn of role {message['role']!r:.40} with {mark}"
            fix = "Only an assistant's turn is trained on: whole, or with a weight of 0 not at all."
            raise BadInput(row.place, cause, fix)
