"""GLM-4.5 and later: `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`."""

import re

from rlctl.engine.chat.tool_calls import Call, CallSyntaxError, Format, Schemas
from rlctl.engine.chat.tool_formats.parsing import expect, read_arguments

_NAME = re.compile(r"\s*([\w.-]+)")
# A value may itself contain `</arg_value>`.
_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
    re.DOTALL,
)


def _read(start: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    text = start.string
    function = _NAME.match(text, start.end())
    if not function:
        raise CallSyntaxError("it names no function")
    name = function[1]
    arguments, end = read_arguments(_ARGUMENT, text, function.end(), schemas.get(name, {}))
    return [Call(name, arguments)], expect("</tool_call>", text, end, "each argument needs a key and a value")


FORMAT = Format(
    name="glm",
    start=re.compile("<tool_call>"),
    read=_read,
    closing="</tool_call>",
    marks=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    stop_marks=("<|observation|>",),
    result_mark="<|observation|>",
)
