"""Gemma 4: `<|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>`. Keys are bare, and strings have no escapes."""

import json
import re
from typing import Any

from rlctl.engine.chat.tool_calls import MAX_DEPTH, TOO_DEEP, Call, CallSyntaxError, Format, Schemas
from rlctl.engine.chat.tool_formats.parsing import expect, skip_space

_QUOTE = '<|"|>'
_NAME = re.compile(r"\s*call:([\w.-]+)\s*(?=\{)")
_KEY = re.compile(r'\s*(?:<\|"\|>([^<]*)<\|"\|>\s*|([^:,{}<]+)):')
_SCALAR = re.compile(r"true|false|null|None|-?(?:0|[1-9]\d{0,999})(?:\.\d+)?(?:[eE][-+]?\d+)?", re.ASCII)


def _read(start: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    function = _NAME.match(start.string, start.end())
    if not function:
        raise CallSyntaxError("it names no function")
    arguments, end = _value(start.string, function.end(), 0)
    return [Call(function[1], arguments)], expect("<tool_call|>", start.string, end, "text follows its end")


def _value(text: str, position: int, depth: int) -> tuple[Any, int]:
    position = skip_space(text, position)
    if depth > MAX_DEPTH:
        raise CallSyntaxError(f"it is {TOO_DEEP}", position)
    if text.startswith(_QUOTE, position):
        first = position + len(_QUOTE)
        last = text.find(_QUOTE, first)
        if last < 0:
            raise CallSyntaxError("a string is not closed", first)
        return text[first:last], last + len(_QUOTE)
    if text.startswith(("{", "["), position):
        return _container(text, position, depth)
    scalar = _SCALAR.match(text, position)
    if not scalar:
        raise CallSyntaxError("a value is missing, or is a string without its quotes", position)
    return (None if scalar[0] == "None" else json.loads(scalar[0])), scalar.end()


def _container(text: str, position: int, depth: int) -> tuple[Any, int]:
    is_object = text[position] == "{"
    keys, values = [], list[Any]()
    position = skip_space(text, position + 1)
    while not text.startswith("}" if is_object else "]", position):
        if values:
            position = expect(",", text, position, "a comma or a closing bracket is missing")
        if is_object:
            key = _KEY.match(text, position)
            if not key:
                raise CallSyntaxError("a key is missing", position)
            keys.append(key[2].strip() if key[2] else key[1])
            position = key.end()
        value, position = _value(text, position, depth + 1)
        values.append(value)
        position = skip_space(text, position)
    return (dict(zip(keys, values, strict=True)) if is_object else values), position + 1


FORMAT = Format(
    name="gemma",
    start=re.compile(r"<\|tool_call>"),
    read=_read,
    closing="<tool_call|>",
    marks=("<|tool_call>", "<tool_call|>", _QUOTE),
    stop_marks=("<|tool_response>",),
    result_mark="<|tool_response>",
)
