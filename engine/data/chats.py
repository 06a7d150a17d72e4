"""Assembles a prompt from the columns that other trainers spread it over: system, history, context, input."""

import math
import re
from collections.abc import Collection
from typing import Any

from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data.cells import is_blank, parse_structure
from rlctl.engine.data.readers.rows import Row, normalize_name
from rlctl.engine.data.turns import ROLES
from rlctl.errors import BadInput

SHAREGPT, ALPACA = "conversations", "instruction"
SYSTEM_KEYS = ("system", "system_prompt")
_INPUT_OR_OUTPUT_KEYS = ("paragraph", "article", "story")
_CONTEXT_KEYS = ("context", "passage", *_INPUT_OR_OUTPUT_KEYS)
_PROMPT_PART_KEYS = {normalize_name(key) for key in (*SYSTEM_KEYS, *_CONTEXT_KEYS, "input")}
_JSON_START = re.compile(r"""\s*(?P<list>\[\s*)?\{\s*["']""")
_ROLE_FIELD = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_CONTENT_FIELD = re.compile(r"""["'](content|value)["']\s*:""")


def parse_messages(row: Row, key: str, *, is_completion: bool = False) -> Any:
    """Return a column's value, parsed if it is the JSON of messages. Any other JSON stays text.

    A completion may be one message, and a prompt must be a list.
    """
    value = row.get(key)
    start = _JSON_START.match(value) if isinstance(value, str) else None
    may_be_messages = start and (start["list"] or is_completion)
    if not (may_be_messages and _ROLE_FIELD.search(value) and _CONTENT_FIELD.search(value)):
        return value
    if (parsed := parse_structure(value)) is None:
        cause = f"column {key!r} looks like chat messages, but is not valid JSON"
        raise BadInput(row.place, cause, "Fix it. If it is meant as text, make it the content of a message.")
    turns = parsed if isinstance(parsed, list) else [parsed]
    are_messages = all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)
    return parsed if are_messages else value


def holds_messages(row: Row, key: str) -> bool:
    return isinstance(parse_messages(row, key), list)


def with_alpaca_columns(row: Row, key: str, messages: Messages) -> Messages:
    """Add the input and the history that an Alpaca row, or ms-swift's `query`, keeps in other columns."""
    if normalize_name(key) not in (ALPACA, "query") or len(messages) != 1:
        return messages
    if normalize_name(key) == ALPACA:
        parts = (messages[0]["content"], _text(row, "input") or _text(row, "context"))
        messages = [messages[0] | {"content": "\n".join(filter(None, parts))}]
    return [*_history(row), *messages]


def system_of(row: Row, key: str) -> str | None:
    """Return the row's system prompt, unless the prompt is plain text that already includes it."""
    texts = (_text(row, column) for column in SYSTEM_KEYS if normalize_name(column) != normalize_name(key))
    system = next(filter(None, texts), None)
    prompt = row.get(key)
    is_text = isinstance(prompt, str) and not _JSON_START.match(prompt)
    return None if system and is_text and _is_in_prompt(system, [{"content": prompt}]) else system


def with_context(
    row: Row, messages: Messages, used: Collection[str | None], *, is_answered: bool
) -> Messages:
    """Put a passage before the question and an `input` after it, unless the prompt already has the text."""
    for column in _unused_prompt_columns(row, used):
        if normalize_name(column) not in (*_CONTEXT_KEYS, "input") or is_blank(row.get(column)):
            continue
        value = row.get(column)
        parts = value if isinstance(value, list) else [value]
        if not all(isinstance(part, str | int | float) for part in parts):
            cause = f"column {column!r} may be a part of the question, and is not text"
            raise BadInput(row.place, cause, "Make it text. To leave it out, set data.prompt_key.")
        if not all(_is_in_prompt(str(part), messages) for part in parts):
            if normalize_name(column) in _INPUT_OR_OUTPUT_KEYS and not is_answered:
                cause = f"column {column!r} may be a part of the question, or what the model is to write"
                fix = "To put it in the prompt, rename it to context. To leave it out, set data.prompt_key."
                raise BadInput(row.place, cause, fix)
            text = "\n\n".join(map(str, parts))
            before, after = ("", f"\n{text}") if normalize_name(column) == "input" else (f"{text}\n\n", "")
            messages = wrap_last_user_message(messages, before, after)
    return messages


def last_user_index(messages: Messages) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def wrap_last_user_message(messages: Messages, before: str, after: str) -> Messages:
    last = last_user_index(messages)
    changed = messages[last] | {"content": before + messages[last]["content"] + after}
    return [*messages[:last], changed, *messages[last + 1 :]]


def omitted_columns(row: Row, messages: Messages, used: Collection[str | None]) -> list[str]:
    """Return the columns that other trainers would add to the prompt, and whose text `messages` lack."""
    texts = {column: row.fields[column] for column in _unused_prompt_columns(row, used)}
    return [key for key, text in texts.items() if isinstance(text, str) and not _is_in_prompt(text, messages)]


def _unused_prompt_columns(row: Row, used: Collection[str | None]) -> list[str]:
    unused = _PROMPT_PART_KEYS - {normalize_name(key) for key in used if key}
    return [column for column in row.fields if normalize_name(column) in unused]


def _is_in_prompt(text: str, messages: Messages) -> bool:
    """Whether the messages contain the text as whole words: an input of 1 is not in "Add 10"."""
    if len(text) > 100 and any(text.strip() in message["content"] for message in messages):
        return True
    words = " ".join(re.findall(r"\w+|\S", text))
    shown = " ".join(re.findall(r"\w+|\S", " ".join(message["content"] for message in messages)))
    return not words or f" {words} " in f" {shown} "


def _text(row: Row, key: str) -> str:
    value = row.get(key)
    if isinstance(value, list | dict | bytes):
        raise BadInput(row.place, f"column {key!r} is not text", "Fix or remove the row.")
    is_nan = isinstance(value, float) and math.isnan(value)  # pandas' blank
    return "" if value is None or is_nan or not str(value).strip() else str(value)


def _history(row: Row) -> Messages:
    pairs = row.parse_nested("history", row.get("history"), "[") or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in pairs
    ):
        raise BadInput(row.place, "column 'history' is not a list of pairs", 'Write [["asked", "answered"]].')
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
