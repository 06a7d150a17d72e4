"""OLMo 3: `<function_calls>f(k="v")</function_calls>`, with a call on each line.

The chat template writes each value as JSON, and the model may also write a Python literal.
"""

import re
from typing import Any

from rlctl.engine.chat.tool_calls import Call, CallSyntaxError, Format, Schemas
from rlctl.engine.chat.tool_formats.parsing import LITERAL_ERRORS, expect, literal

_OPENING, _CLOSING = "<function_calls>", "</function_calls>"
_NAME = re.compile(r"\s*([\w.-]+)\(")
_KEY = re.compile(r"\s*([\w.-]+)\s*=")
_COMMA = re.compile(r"\s*,")
_STRING_OR_MARK = re.compile(
    r"""(?P<quote>\"\"\"|'''|"|')(?:\\.|(?!(?P=quote))[^\\])*+(?P=quote)|[]["'(){},<\\]|\Z""", re.DOTALL
)


def _read(start: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    text, position, calls = start.string, start.end(), []
    while function := _NAME.match(text, position):
        arguments, position = _arguments(text, function.end())
        calls.append(Call(function[1], arguments))
    if not calls:
        raise CallSyntaxError("it names no function")
    return calls, expect(_CLOSING, text, position, "text follows its end")


def _arguments(text: str, position: int) -> tuple[dict[str, Any], int]:
    arguments = {}
    while key := _KEY.match(text, position):
        position = _end_of_value(text, key.end())
        try:
            arguments[key[1]] = literal(text[key.end() : position].strip())
        except LITERAL_ERRORS:
            raise CallSyntaxError("a value is neither JSON nor a Python literal", position) from None
        if comma := _COMMA.match(text, position):
            position = comma.end()
    return arguments, expect(")", text, position, "each argument must be written as key=value")


def _end_of_value(text: str, position: int) -> int:
    """Find the first comma or closing bracket outside the value's strings and brackets."""
    depth = 0
    for match in _STRING_OR_MARK.finditer(text, position):
        if match[0] in ("(", "[", "{"):
            depth += 1
        elif match[0] in (")", "]", "}") and depth:
            depth -= 1
        elif not match["quote"] and not (match[0] == "," and depth):
            break
    return match.start()


FORMAT = Format(
    name="olmo", start=re.compile(_OPENING), read=_read, closing=_CLOSING, marks=(_OPENING, _CLOSING)
)
