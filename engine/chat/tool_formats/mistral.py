"""Mistral: `[TOOL_CALLS]f[ARGS]{"k": "v"}`, and before tokenizer 11, a JSON list after `[TOOL_CALLS]`."""

import re

from rlctl.engine.chat.tool_calls import Call, CallSyntaxError, Format, Schemas
from rlctl.engine.chat.tool_formats.parsing import call_from_object, checked_call, json_at

_HEADER = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\s*(\w+)\s*)?(?:\[ARGS\]|(?=\{))")


def _read(start: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    if header := _HEADER.match(start.string, start.end()):
        arguments, end = json_at(start.string, header.end())
        return [checked_call(header[1], arguments, end, header[2])], end
    listed, end = json_at(start.string, start.end())
    if not isinstance(listed, list) or not listed:
        raise CallSyntaxError("it needs a list of calls", end)
    return [call_from_object(value, end) for value in listed], end


FORMAT = Format(
    name="mistral",
    start=re.compile(r"\[TOOL_CALLS\]"),
    read=_read,
    marks=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
