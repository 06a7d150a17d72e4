"""Hermes, as in Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {"k": "v"}}</tool_call>`."""

import re

from rlctl.engine.chat.tool_calls import Call, Format, Schemas
from rlctl.engine.chat.tool_formats.parsing import call_from_object, expect, json_at

EXAMPLE = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


def _read(start: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    value, end = json_at(start.string, start.end())
    call = call_from_object(value, end)
    return [call], expect("</tool_call>", start.string, end, "it is not valid JSON (Extra data)")


FORMAT = Format(
    name="hermes",
    start=re.compile("<tool_call>"),
    read=_read,
    closing="</tool_call>",
    marks=("<tool_call>", "</tool_call>"),
)
