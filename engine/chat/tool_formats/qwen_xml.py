"""Qwen3.5, Qwen3-Coder and Nemotron: `<tool_call><function=f><parameter=k>v</parameter></function>...`."""

import re

from rlctl.engine.chat.tool_calls import Call, CallSyntaxError, Format, Schemas
from rlctl.engine.chat.tool_formats.parsing import expect, read_arguments

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
# The line break on each side of a value is the format's. A value may itself contain `</parameter>`.
_PARAMETER = re.compile(
    r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)


def _read(start: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    text = start.string
    function = _FUNCTION.match(text, start.end())
    if not function:
        raise CallSyntaxError("it names no function")
    name = function[1].strip()
    arguments, end = read_arguments(_PARAMETER, text, function.end(), schemas.get(name, {}))
    end = expect("</function>", text, end, "a parameter or the function is not closed")
    return [Call(name, arguments)], expect("</tool_call>", text, end, "it must hold just one function")


FORMAT = Format(
    name="qwen_xml",
    start=re.compile("<tool_call>"),
    read=_read,
    closing="</tool_call>",
    marks=("<tool_call>", "</tool_call>"),
)
