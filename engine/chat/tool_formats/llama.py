"""Llama 3: `{"name": "f", "parameters": {"k": "v"}}`, which may follow `<|python_tag|>`."""

import re

from rlctl.engine.chat.tool_calls import Call, Format, Schemas
from rlctl.engine.chat.tool_formats.parsing import call_from_object, json_at

# No mark is required, so a call is told from an answer in JSON by its first keys.
_CALL_KEYS = (
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)"\s*:'
)


def _read(start: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    value, end = json_at(start.string, start.start("brace") if start["brace"] else start.end())
    return [call_from_object(value, end)], end


FORMAT = Format(
    name="llama",
    start=re.compile(rf"(?:<\|python_tag\|>\s*)?(?P<brace>{_CALL_KEYS})|<\|python_tag\|>"),
    read=_read,
    marks=("<|python_tag|>",),
    stop_marks=("<|eom_id|>",),
)
