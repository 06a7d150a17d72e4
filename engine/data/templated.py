"""Builds a row's prompt from its columns, as `data.prompt_template` says."""

import json
import math
from collections.abc import Collection
from typing import Any

from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import chats, columns, multiple_choice
from rlctl.engine.data.cells import is_blank, parse_structure
from rlctl.engine.data.multiple_choice import Choices
from rlctl.engine.data.readers.rows import MISSING, DataSource, Row, normalize_name
from rlctl.errors import BadInput
from rlctl.text import prompt_template
from rlctl.text.prompt_template import Placeholder

KEY = "data.prompt_template"
COLUMN = "prompt_template"
"""The column in which `with_prompt` puts the prompt."""
_OPTION_COLUMNS = (*multiple_choice.LIST_COLUMNS, "endings", "candidates", "alternatives")
_DOUBLE_THE_BRACES = "For braces that are text, write {{ and }}."


def with_prompt(row: Row, template: str, *, is_multiple_choice: bool) -> Row:
    """Return the row with its prompt, as messages, in `COLUMN`.

    A column that holds a conversation stands for its last user message, which the template replaces.
    """
    names = prompt_template.columns_of(template)
    options = options_in(row, template, is_multiple_choice=is_multiple_choice)
    for name in names:
        if row.get(name, MISSING) is MISSING and not (options and options.column == name):
            cause = f"it has no column {name!r:.80}, which {KEY} names"
            fix = f"The columns are: {', '.join(row.fields)}. {_DOUBLE_THE_BRACES}"
            raise BadInput(row.place, cause, fix)
    messages: Messages = [{"role": "user", "content": ""}]
    texts = {options.column: options.lines} if options else {}
    if chat := next((name for name in names if _is_conversation(row, name)), None):
        messages = columns.read_messages(row, chat, "prompt_template", "user")
        texts[chat] = messages[chats.last_user_index(messages)]["content"]

    def text_of(part: Placeholder) -> str:
        if part.item is not None:
            return _item(row, part.column, part.item, options)
        return (
            texts[part.column] if part.column in texts else _as_text(row, part.column, row.get(part.column))
        )

    parts = prompt_template.parse(template)
    values = {part: text_of(part) for part in parts if isinstance(part, Placeholder)}
    if not any(value.strip() for value in values.values()):
        raise BadInput(row.place, f"every column that {KEY} names is empty", "Fix or remove the row.")
    last = chats.last_user_index(messages)
    content = "".join(values[part] if isinstance(part, Placeholder) else part for part in parts)
    messages[last] = messages[last] | {"content": content}
    # A system column that the template shows must not become a system message as well.
    shown = {normalize_name(name) for name in names} & set(map(normalize_name, chats.SYSTEM_KEYS))
    fields = {name: value for name, value in row.fields.items() if normalize_name(name) not in shown}
    return row._replace(fields=fields | {COLUMN: messages})


def options_in(row: Row, template: str, *, is_multiple_choice: bool) -> Choices | None:
    """Return the options that the template shows. With `is_multiple_choice`, their column has any name."""
    names = prompt_template.columns_of(template)
    named = [name for name in names if normalize_name(name.rpartition(".")[2]) in _OPTION_COLUMNS]
    if is_multiple_choice and not named:
        lists = [name for name in names if _structure(row, name) and not _is_conversation(row, name)]
        named = [] if multiple_choice.find(row, None, ()) else lists[-1:]
    if named and row.get(named[0], MISSING) is MISSING:  # as in MMLU's files, with a column for each option
        found = multiple_choice.find(row, None, ())
        return found._replace(column=named[0]) if found else None
    return multiple_choice.from_cell(row, named[0]) if named and row.get(named[0]) else None


def require_hidden(template: str, hidden: Collection[str | None]) -> None:
    """Refuse a template that would show the model one of the `hidden` columns: its answer or completion."""
    for name in prompt_template.columns_of(template):
        if normalize_name(name) in {normalize_name(key) for key in hidden if key}:
            cause = f"{{{name}}} would show the model the column that it is to answer with"
            raise BadInput(
                KEY, cause, f"Remove it, or name another column as the answer. {_DOUBLE_THE_BRACES}"
            )


def note_empty_columns(row: Row, template: str, source: DataSource) -> None:
    """An empty column may be optional, as Alpaca's `input` is, or may be a question that was lost."""
    for name in prompt_template.columns_of(template):
        value = row.get(name, MISSING)
        if value is MISSING:  # options that are in other columns
            continue
        is_empty = not value.strip() if isinstance(value, str) else is_blank(value)
        if is_empty:
            source.add_note(f"the column {name!r}, which {KEY} shows, is empty in some rows")


def holds_messages(row: Row, key: str, template: str | None) -> bool:
    """Whether a row's prompt is a conversation, in the column `key` or in a column of the template."""
    if key == COLUMN and template:
        return any(_is_conversation(row, name) for name in prompt_template.columns_of(template))
    return chats.holds_messages(row, key)


def _is_conversation(row: Row, name: str) -> bool:
    turns = chats.parse_messages(row, name)
    if not isinstance(turns, list) or not turns:
        return False
    return all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)


def _structure(row: Row, name: str) -> list[Any] | dict[Any, Any] | None:
    """Return a column's list or object. Only a table stores them as text."""
    value = row.get(name)
    if isinstance(value, str):
        return parse_structure(value) if row.is_tabular and value.lstrip().startswith(("[", "{")) else None
    return value if isinstance(value, list | dict) else None


def _item(row: Row, name: str, index: int, options: Choices | None) -> str:
    items = options.texts if options and options.column == name else _structure(row, name)
    if not isinstance(items, list) or index >= len(items):
        cause = f"column {name!r} is not a list with an item {index}, which {KEY} names"
        raise BadInput(row.place, cause, "Items are counted from 0. Without an index, all are shown.")
    return _as_text(row, name, items[index])


def _as_text(row: Row, name: str, value: Any) -> str:
    """Show a list of texts one to a line, and any other list or object as JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        raise BadInput(row.place, f"column {name!r} holds bytes, not text", f"Remove it from {KEY}.")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    )
