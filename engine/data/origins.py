"""Records where a row comes from, and which columns the rows have between them."""

from collections.abc import Iterable

from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import chats
from rlctl.engine.data.readers.rows import Row
from rlctl.rewards.types import Origin

_MAX_SHARED_COLUMNS = 1024


def is_text(row: Row, prompt_key: str, messages: Messages) -> bool:
    """Whether a prompt is plain text. A text that has been given a system message is a conversation."""
    return len(messages) == 1 and not chats.holds_messages(row, prompt_key)


def add_column_names(known: dict[str, None], names: Iterable[str]) -> None:
    """Add a row's columns to an ordered set. Beyond the limit, only the rows that have a column pass it."""
    if len(known) < _MAX_SHARED_COLUMNS:
        known |= dict.fromkeys(names)


def column_names(rows: Iterable[Origin]) -> list[str]:
    known: dict[str, None] = {}
    for row in rows:
        add_column_names(known, row.fields)
    return list(known)
