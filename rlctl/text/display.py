"""Formats values as text that is safe in a terminal and valid in JSON."""

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

# Control characters, which a terminal obeys; marks that reverse the writing direction; lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def encodable(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot encode, with a question mark."""
    return text.encode(errors="replace").decode()


def mark_escaper(marks: Iterable[str]) -> Callable[[str], str]:
    """Return a function that puts a space after the first character of each mark or special token."""
    longest_first = sorted((mark for mark in marks if len(mark) > 1), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
    return lambda text: pattern.sub(lambda mark: f"{mark[0][0]} {mark[0][1:]}", text)


def plain(text: str) -> str:
    """Escape every character that a terminal would act on, in text from a user or a model."""
    return _UNSAFE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int) -> str:
    line = plain(" ".join(text[: limit * 8].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def truncate_at_word(text: str, limit: int) -> str:
    """Truncate between words, since half of a secret would no longer be recognized and redacted."""
    return text if len(text) <= limit else re.sub(r"\S*\Z", "…", text[:limit], count=1)


def number(value: float | None) -> str:
    """Format a number with four significant digits. Zero never has a minus sign."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:z.4g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def to_json(value: Any) -> str:
    """Format a value as JSON. NaN and infinity become strings that `float` reads: null would hide them."""
    import msgspec  # every reward process imports this file, and none calls this function

    def visible(item: Any) -> Any:
        if isinstance(item, float) and not math.isfinite(item):
            return json.dumps(item)
        if isinstance(item, dict):
            return {key: visible(inner) for key, inner in item.items()}
        return [visible(inner) for inner in item] if isinstance(item, list | tuple) else item

    built = msgspec.to_builtins(value)
    try:  # the standard library indents slowly, in Python
        return msgspec.json.format(json.dumps(built, allow_nan=False), indent=2)
    except (ValueError, msgspec.DecodeError):  # NaN, infinity or a lone surrogate
        return json.dumps(visible(built), indent=2)
