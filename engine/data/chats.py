"""Conversations as other tools write them, turned into messages: in a cell, ShareGPT's, and Alpaca's."""

import math
import re
from collections.abc import Collection
from typing import Any

from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data.cells import structure
from rlctl.engine.data.media import is_blank
from rlctl.engine.data.readers.rows import Row, folded
from rlctl.engine.data.turns import ROLES
from rlctl.errors import BadInput

SHAREGPT, ALPACA = "conversations", "instruction"
_SYSTEM_KEYS = ("system", "system_prompt")
_READ_OR_WRITTEN = ("paragraph", "article", "story")
_BEFORE_A_QUESTION = ("context", "passage", *_READ_OR_WRITTEN)
_BESIDE_A_PROMPT = {*map(folded, (*_SYSTEM_KEYS, *_BEFORE_A_QUESTION, "input"))}
_OPENING = re.compile(r"""\s*(?P<list>\[\s*)?\{\s*["']""")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_WORDS = re.compile(r"""["'](content|value)["']\s*:""")


def unpacked(row: Row, key: str, value: Any, *, is_reply: bool = False) -> Any:
    """Messages, if the text spells a list of them, or a reply spells one. Other JSON stays text."""
    opening = _OPENING.match(value) if isinstance(value, str) else None
    if not (opening and (opening["list"] or is_reply) and _SPEAKER.search(value) and _WORDS.search(value)):
        return value
    if (found := structure(value)) is None:
        cause = f"column {key!r} looks like chat messages, but is not valid JSON"
        raise BadInput(row.place, cause, "Mend it. If it is meant as text, make it the content of a message.")
    turns = found if isinstance(found, list) else [found]
    return found if all(isinstance(one, dict) and one.keys() & {"role", "from"} for one in turns) else value


def completed(row: Row, key: str, messages: Messages) -> Messages:
    """A prompt, with what an Alpaca row or ms-swift's `query` has of it in other columns."""
    if folded(key) not in (ALPACA, "query") or len(messages) != 1:
        return messages
    if folded(key) == ALPACA:
        parts = (messages[0]["content"], _text(row, "input") or _text(row, "context"))
        messages = [messages[0] | {"content": "\n".join(filter(None, parts))}]
    return [*_history(row), *messages]


def system_of(row: Row, key: str) -> str | None:
    """The text of the row's system column, unless the prompt is one text that has it already."""
    texts = (_text(row, column) for column in _SYSTEM_KEYS if folded(column) != folded(key))
    system, prompt = next(filter(None, texts), None), row.get(key)
    is_text = isinstance(prompt, str) and not _OPENING.match(prompt)
    return None if system and is_text and _is_shown(system, [{"content": prompt}]) else system


def with_context(
    row: Row, messages: Messages, read: Collection[str | None], *, is_answered: bool
) -> Messages:
    """A passage goes before the question and an `input` after it, unless the prompt already has that text."""
    for column in _unread(row, read):
        if folded(column) not in (*_BEFORE_A_QUESTION, "input") or is_blank(value := row.get(column)):
            continue
        parts = value if isinstance(value, list) else [value]
        if not all(isinstance(part, str | int | float) for part in parts):
            cause = f"column {column!r} may be a part of the question, and is not text"
            raise BadInput(row.place, cause, "Make it text. To leave it out, set data.prompt_key.")
        if not all(_is_shown(str(part), messages) for part in parts):
            if folded(column) in _READ_OR_WRITTEN and not is_answered:
                cause = f"column {column!r} may be a part of the question, or what the model is to write"
                fix = "To put it in the prompt, rename it to context. To leave it out, set data.prompt_key."
                raise BadInput(row.place, cause, fix)
            text = "\n\n".join(map(str, parts))
            before, after = ("", f"\n{text}") if folded(column) == "input" else (f"{text}\n\n", "")
            messages = with_text(messages, before, after)
    return messages


def with_text(messages: Messages, before: str, after: str) -> Messages:
    """With text around the user's last message."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    last = users[-1] if users else 0
    changed = messages[last] | {"content": before + messages[last]["content"] + after}
    return [*messages[:last], changed, *messages[last + 1 :]]


def left_out(row: Row, messages: Messages, read: Collection[str | None]) -> list[str]:
    """Columns that other trainers would add to the prompt, and whose text `messages` lack."""
    texts = {column: row.fields[column] for column in _unread(row, read)}
    return [
        column for column, text in texts.items() if isinstance(text, str) and not _is_shown(text, messages)
    ]


def _unread(row: Row, read: Collection[str | None]) -> list[str]:
    beside = [column for column in row.fields if folded(column) in _BESIDE_A_PROMPT]
    return [column for column in beside if all(folded(column) != folded(key or "") for key in read)]


def _is_shown(text: str, messages: Messages) -> bool:
    """As whole words: an input of 1 is not in "Add 10"."""
    if len(text) > 100 and any(text.strip() in message["content"] for message in messages):
        return True
    words = " ".join(re.findall(r"\w+|\S", text))
    shown = " ".join(re.findall(r"\w+|\S", " ".join(message["content"] for message in messages)))
    return not words or f" {words} " in f" {shown} "


def _text(row: Row, key: str) -> str:
    value = row.get(key)
    if isinstance(value, list | dict | bytes):
        raise BadInput(row.place, f"column {key!r} is not text", "Mend or remove the row.")
    is_nan = isinstance(value, float) and math.isnan(value)  # pandas' blank
    return "" if value is None or is_nan or not str(value).strip() else str(value)


def _history(row: Row) -> Messages:
    pairs = row.unpacked("history", row.get("history"), "[") or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and [*map(type, pair)] == [str, str] for pair in pairs
    ):
        raise BadInput(row.place, "column 'history' is not a list of pairs", 'Write [["asked", "answered"]].')
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
