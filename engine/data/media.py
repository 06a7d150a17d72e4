"""Refuses rows with an image, a video or audio, which a text model would silently be trained without."""

import re
from functools import lru_cache
from typing import Any

from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data.cells import is_blank
from rlctl.engine.data.readers.rows import Row, normalize_name
from rlctl.errors import BadInput

_KINDS = {"image": "an image", "img": "an image", "video": "a video", "audio": "audio", "file": "a file"}
_COLUMN = re.compile(
    r"(?:decoded|rejected)?(image|img|video|audio)s?(?:(?:url|path|file|filename)s?|bytes|base64|\d+)?"
)
_PART = re.compile(r"(?:input_)?(image|video|audio|file)(?:_url)?")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# <video> and <audio> are common in questions on HTML, so they count only at the start or the end of a line.
_PLACEHOLDER = re.compile(
    r"<image(?:[ _]?\d+)?>|<\|(?:image|video|audio)(?:_pad|_\d+)?\|>|<start_of_image>"
    r"|^<(?:video|audio)>|<(?:video|audio)>$",
    re.MULTILINE,
)


def refusal(row: Row, cause: str, alternative: str = "") -> BadInput:
    fix = f"rlctl trains on text only. Remove the rows that need more. {alternative}"
    return BadInput(row.place, f"{cause}, which the model would not be given", fix.strip())


def kind_of_part(part: dict[str, Any]) -> str:
    """Name the media that a content part holds, or return "" if it holds none."""
    match = _PART.fullmatch(str(part.get("type") or next(iter(part), "")))
    return _KINDS[match[1]] if match else ""


def require_text_only(row: Row, messages: Messages, used: tuple[str | None, ...]) -> None:
    """Refuse a row with media. The `used` columns (prompt, answer, completions) may have any name."""
    for column, kind in _media_columns(tuple(row.fields)):
        if column not in used and not is_blank(row.fields[column]):
            raise refusal(row, f"column {column!r} has {kind}", "If the text is enough, rename the column.")
    for message in messages:
        if message["role"] == "assistant":
            continue
        for column, kind in _media_columns(tuple(message)):
            if not is_blank(message[column]):
                raise refusal(row, f"a message has {kind} in {column!r}")
        if tag := _find_placeholder(message["content"]):
            cause = f"{tag} in its prompt stands for media"
            raise refusal(row, cause, "If it is text, put it in backticks.")


@lru_cache(maxsize=64)
def _media_columns(names: tuple[Any, ...]) -> list[tuple[str, str]]:
    matches = ((name, _COLUMN.fullmatch(normalize_name(str(name)))) for name in names)
    return [(name, _KINDS[match[1]]) for name, match in matches if match]


def _find_placeholder(text: str) -> str:
    """Return the first media placeholder. A tag inside code, or with a closing tag, is only markup."""
    if "<" not in text:
        return ""
    tags = dict.fromkeys(_PLACEHOLDER.findall(_CODE.sub("code", text))[:100])
    return next((tag for tag in tags if f"</{tag[1:]}" not in text), "")
