"""Refusing rows with an image, a video or a sound, which a text model would be trained without."""

import math
import re
from functools import lru_cache
from typing import Any

from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data.readers.rows import Row, folded
from rlctl.errors import BadInput

_KINDS = {"image": "an image", "img": "an image", "video": "a video", "audio": "audio", "file": "a file"}
_COLUMN = re.compile(
    r"(?:decoded|rejected)?(image|img|video|audio)s?(?:(?:url|path|file|filename)s?|bytes|base64|\d+)?"
)
_PART = re.compile(r"(?:input_)?(image|video|audio|file)(?:_url)?")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# <video> and <audio> are common in questions on HTML, so they count only at the start or the end of a line.
_MARKER = re.compile(
    r"<image(?:[ _]?\d+)?>|<\|(?:image|video|audio)(?:_pad|_\d+)?\|>|<start_of_image>"
    r"|^<(?:video|audio)>|<(?:video|audio)>$",
    re.MULTILINE,
)


def refusal(row: Row, cause: str, otherwise: str = "") -> BadInput:
    fix = f"rlctl trains on text only. Remove the rows that need more. {otherwise}"
    return BadInput(row.place, f"{cause}, which the model would not be given", fix.strip())


def kind_of_part(part: dict[str, Any]) -> str:
    """What a part of a message's content holds, if that is media."""
    found = _PART.fullmatch(str(part.get("type") or next(iter(part), "")))
    return _KINDS[found[1]] if found else ""


def require_text_only(row: Row, messages: Messages, read: tuple[str | None, ...]) -> None:
    """`read` are the columns of the prompt, the answer and the completions, whatever they are called."""
    for column, kind in _media_columns(tuple(row.fields)):
        if column not in read and not is_blank(row.fields[column]):
            raise refusal(row, f"column {column!r} has {kind}", "If the text is enough, rename the column.")
    for message in messages:
        if message["role"] == "assistant":
            continue
        for column, kind in _media_columns(tuple(message)):
            if not is_blank(message[column]):
                raise refusal(row, f"a message has {kind} in {column!r}")
        if marker := _marker(message["content"]):
            raise refusal(
                row, f"{marker} in its prompt stands for media", "If it is text, put it in backticks."
            )


@lru_cache(maxsize=64)
def _media_columns(names: tuple[Any, ...]) -> list[tuple[str, str]]:
    matches = ((name, _COLUMN.fullmatch(folded(str(name)))) for name in names)
    return [(name, _KINDS[match[1]]) for name, match in matches if match]


def _marker(text: str) -> str:
    """A tag in code, or with a closing tag, is markup."""
    if "<" not in text:
        return ""
    markers = dict.fromkeys(_MARKER.findall(_CODE.sub("code", text))[:100])
    return next((marker for marker in markers if f"</{marker[1:]}" not in text), "")


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing, as any format or pandas writes that."""
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    if isinstance(value, list):
        return all(map(is_blank, value))
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null", "None", "nan")
    return value is None or value == b"" or (isinstance(value, float) and math.isnan(value))
