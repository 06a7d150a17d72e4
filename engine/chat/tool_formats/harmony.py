"""Harmony, of gpt-oss: `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"k": "v"}`.

The recipient may also come before the channel.
"""

import re

from rlctl.engine.chat.tool_calls import Call, Format, Schemas
from rlctl.engine.chat.tool_formats.parsing import checked_call, json_at

_HEADER = re.compile(
    r"(?:to=(?P<before>[^\s<]{1,128})\s*<\|channel\|>|<\|channel\|>\w+\s+to=(?P<after>[^\s<]+))"
    r"[^{]{0,80}?<\|message\|>"
)


def _read(start: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    name = (start["before"] or start["after"]).removeprefix("functions.")
    arguments, end = json_at(start.string, start.end())
    return [checked_call(name, arguments, end)], end


FORMAT = Format(name="harmony", start=_HEADER, read=_read, stop_marks=("<|call|>",), history_mark="<|end|>")
