"""One message, as any trainer spells it, in the form that chat templates read."""

import json
import unicodedata
from typing import Any

from rlctl.engine.chat.messages import PREFILL, REASONING_KEYS, Message
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import media
from rlctl.engine.data.cells import structure
from rlctl.engine.data.readers.rows import Row
from rlctl.errors import BadInput

_CALL = "tool_call"
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant")
ROLES |= dict.fromkeys(("function_call", "tool_call"), _CALL)
ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_LOSS_MARKS = (
    "weight",
    "loss",
    "loss_scale",
    "loss_weight",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
)
_PARTIAL_MARKS = ("train_detail", "training_detail", "reasoning_training_detail")
_MARK_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def read(row: Row, key: str, turns: list[Message]) -> Messages:
    """ms-swift gives each call a message of its own. Those join the assistant's message before them."""
    messages: Messages = []
    for turn in turns:
        message = _message(row, key, turn)
        if message["role"] != _CALL:
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant":
            earlier = messages[-1]
            if _marks(message) and _has_loss(message) != _has_loss(earlier):
                cause = f"column {key!r} marks a tool call and the rest of its turn differently for the loss"
                raise BadInput(row.place, cause, "Give both the same mark.")
            earlier["tool_calls"] = [*earlier.get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message | {"role": "assistant"})
    return messages


def _message(row: Row, key: str, turn: Message) -> Message:
    message = {name: value for name, value in turn.items() if value is not None}
    if "role" not in message and "from" in message and "value" in turn:
        if _word(str(turn["from"])) not in ROLES:
            cause = f"column {key!r} has a turn from {turn['from']!r:.40}"
            raise BadInput(row.place, cause, f"Use one of: {', '.join(ROLES)}.")
        message = {"role": message.pop("from"), "content": message.pop("value", None)} | message
    if isinstance(role := message.get("role"), str):
        message["role"] = ROLES.get(role) or ROLES.get(_word(role), role)
    if len(message) == 2 and role in ("system", "user", "assistant") and type(turn.get("content")) is str:
        return message

    calls = _calls(row, key, message.pop("tool_calls", [])) + _calls(
        row, key, message.pop("function_call", [])
    )
    content = message.get("content")
    if message.get("role") == _CALL:
        calls += _calls(row, key, content)
        message["content"] = ""
    elif isinstance(content, list) and content and all(map(_is_part, content)):
        message["content"], reasoning, listed = _from_parts(row, key, content)
        message |= {REASONING_KEYS[0]: reasoning} if reasoning else {}
        calls += listed
    elif message.get("role") == "tool" and not isinstance(content, str | None):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    if calls:
        message |= {"content": message.get("content") or "", "tool_calls": calls}
    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
        cause = f"column {key!r} has a message without a 'role' and a text 'content'"
        raise BadInput(row.place, cause, "Mend or remove the row.")
    if message["role"] == _CALL and not calls:
        raise _bad_call(row, key, "names no function")

    reasonings = {message.pop(name) for name in REASONING_KEYS if isinstance(message.get(name), str)} - {""}
    if len(reasonings) > 1 or any(message.get(name) for name in REASONING_KEYS):
        cause = f"column {key!r} has a message whose reasoning is not one text"
        raise BadInput(row.place, cause, "Give it as text, in 'reasoning_content' alone.")
    return message | dict.fromkeys(REASONING_KEYS, reasonings.pop()) if reasonings else message


def _word(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip(" .:").lower()


def _is_part(item: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "reasoning", "thinking", _CALL)
    return isinstance(item, dict) and (item.get("type") in kinds or bool(media.kind_of_part(item)))


def _from_parts(row: Row, key: str, parts: list[Message]) -> tuple[str, str, list[Message]]:
    """The text, the reasoning and the calls of a content that is a list."""
    text, reasoning, calls = "", "", []
    for part in parts:
        if kind := media.kind_of_part(part):
            raise media.refusal(row, f"column {key!r} has a message with {kind}")
        value = next((part[name] for name in ("text", "value", part["type"]) if name in part), None)
        if part["type"] == _CALL:
            calls += _calls(row, key, value)
        elif not isinstance(value, str):
            raise BadInput(row.place, f"column {key!r} has a content part with no text", "Mend the row.")
        elif part["type"] in REASONING_KEYS:
            reasoning += value
        else:
            text += value
    return text, reasoning, calls


def _calls(row: Row, key: str, written: Any) -> list[Message]:
    """One call or a list, flat or under `function`, as objects or as JSON. Arguments become an object."""
    if isinstance(written, str):
        written = structure(written) if written.strip() else []
    calls = []
    for call in written if isinstance(written, list) else [written]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _bad_call(row, key, "names no function")
        arguments = function.get("arguments", function.get("parameters"))
        if isinstance(arguments, str):
            arguments = structure(arguments) if arguments.strip() else {}
        elif arguments is None:
            arguments = {}
        if not isinstance(arguments, dict):
            raise _bad_call(row, key, f"gives {function['name']!r:.60} arguments that are not a JSON object")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append(
            identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _bad_call(row: Row, key: str, cause: str) -> BadInput:
    fix = 'Write it as {"name": ..., "arguments": {...}}.'
    return BadInput(row.place, f"column {key!r} has a tool call that {cause}", fix)


def _marks(message: Message) -> dict[str, bool | None]:
    """None stands for a value that is neither on nor off."""
    return {name: _MARK_VALUES.get(str(message[name]).lower()) for name in _LOSS_MARKS if name in message}


def _has_loss(message: Message) -> bool:
    return all(_marks(message).values())


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get(PREFILL) and _has_loss(message)


def require_whole_turns(row: Row, key: str, messages: Messages) -> None:
    """Refuse the marks that ask for anything but training on an assistant's turn or skipping it."""
    for message in messages:
        marks = _marks(message)
        unfit = [name for name in _PARTIAL_MARKS if message.get(name)]
        if message["role"] == "assistant":
            unfit += [name for name, value in marks.items() if value is None]
        else:
            unfit += [name for name in ("train", "training") if marks.get(name)]
        if unfit:
            mark = f"{unfit[0]!r}: {message[unfit[0]]!r:.60}"
            cause = f"column {key!r} has a turn of role {message['role']!r:.40} with {mark}"
            fix = "Only an assistant's turn is trained on: whole, or with a weight of 0 not at all."
            raise BadInput(row.place, cause, fix)
