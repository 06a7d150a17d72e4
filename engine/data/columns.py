"""Finding the prompt and the answer in a row, whichever trainer it was written for."""

import json
import math
from typing import Any

from rlctl.engine.data.readers import Row
from rlctl.engine.rewards.graders import Truth
from rlctl.errors import BadInput

PROMPT_KEYS = ("messages", "prompt", "question", "problem", "query")
ANSWER_KEYS = ("reward_model.ground_truth", "label", "answer", "ground_truth", "solution")
_ABSENT = object()

Messages = list[dict[str, Any]]


def _get(fields: dict[str, Any], key: str) -> Any:
    if key in fields:
        return fields[key]
    value: Any = fields
    for part in key.split("."):
        value = value.get(part, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def detect(row: Row, setting: str, given: str | None, usual: tuple[str, ...], *, required: bool) -> list[str]:
    """The columns that could be meant, the likeliest first."""
    found = [key for key in ([given] if given else usual) if _get(row.fields, key) is not _ABSENT]
    if not found and (given or required):
        wanted = f"no column {given!r}" if given else f"none of the columns {', '.join(usual)}"
        raise BadInput(row.place, f"it has {wanted}", f"Set {setting} to one of: {', '.join(row.fields)}.")
    return found


def messages_of(row: Row, key: str) -> Messages:
    """The prompt as a conversation that waits for the model's turn."""
    value = _get(row.fields, key)

    def refuse(cause: str) -> BadInput:
        return BadInput(
            row.place, f"column {key!r} {cause}", "Mend or remove the row, or set data.prompt_key."
        )

    if value is _ABSENT or value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise refuse("is missing or empty")
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise refuse("is neither text nor a list of messages")
    for message in messages:
        has_text = isinstance(message.get("content"), str) or "tool_calls" in message
        if not isinstance(message.get("role"), str) or not has_text:
            raise refuse("has a message without a 'role' and a text 'content'")
    if messages[-1]["role"] == "assistant":
        raise refuse("ends with the assistant's reply, which the model would be shown")
    try:
        json.dumps(messages, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise refuse("holds half of a surrogate pair, which is not text") from None
    return messages


def tools_of(row: Row) -> list[Any] | None:
    tools = row.fields.get("tools")
    try:
        tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    except ValueError:
        raise BadInput(
            row.place, "column 'tools' is not valid JSON", "Give a list of tool schemas."
        ) from None
    return tools if isinstance(tools, list) and tools else None


def truth_of(row: Row, answer_key: str | None, others: tuple[str, ...], *, needs_text: bool) -> Truth:
    """What rewards get to see. `others` are columns to leave out of `extra_info`."""
    answer = _get(row.fields, answer_key) if answer_key else None
    answer = None if answer is _ABSENT else answer
    if needs_text and (
        answer is None
        or isinstance(answer, list | dict | bytes)
        or (isinstance(answer, float) and not math.isfinite(answer))
        or not str(answer).strip()
    ):
        raise BadInput(
            row.place,
            f"column {answer_key!r} should be text or a number, but is {answer!r:.60}",
            "Mend or remove the row, or set data.answer_key.",
        )
    if "extra_info" in row.fields:
        extra = {} if row.fields["extra_info"] is None else row.fields["extra_info"]
    else:
        used = (answer_key, "data_source", *others)
        extra = {name: value for name, value in row.fields.items() if name not in used}
    return Truth(row.fields.get("data_source"), answer, extra)
