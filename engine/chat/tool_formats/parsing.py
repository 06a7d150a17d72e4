"""Parsing steps that the formats share: JSON at a position, a closing mark, and schema-typed values."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from rlctl.engine.chat.tool_calls import NOT_CLOSED, TOO_DEEP, Call, CallSyntaxError

LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_DECODER = json.JSONDecoder(strict=False)  # models often leave line breaks in a string as they are
_SPACE = re.compile(r"\s*")
_NO_CALL = "it needs a name, and an object of arguments"
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def expect(mark: str, text: str, position: int, cause: str = NOT_CLOSED) -> int:
    """Return the position after a mark that must come next, apart from white space."""
    position = skip_space(text, position)
    if not text.startswith(mark, position):
        raise CallSyntaxError(cause, position)
    return position + len(mark)


def json_at(text: str, position: int) -> tuple[Any, int]:
    """Return the JSON value at a position, and its end. A mark inside a string is part of the string."""
    try:
        return _DECODER.raw_decode(text, skip_space(text, position))
    except (ValueError, RecursionError) as error:
        raise CallSyntaxError(f"it is not valid JSON ({getattr(error, 'msg', TOO_DEEP)})") from None


def checked_call(name: Any, arguments: Any, end: int, call_id: Any = "") -> Call:
    """Validate and build a call. The arguments may be a string of JSON, as in OpenAI's API."""
    if isinstance(arguments, str):
        try:
            arguments = _DECODER.decode(arguments)
        except (ValueError, RecursionError):
            raise CallSyntaxError(_NO_CALL, end) from None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise CallSyntaxError(_NO_CALL, end)
    return Call(name, arguments, call_id if isinstance(call_id, str) else "")


def call_from_object(value: Any, end: int) -> Call:
    """Build a call from `name`, and `arguments` or `parameters`. Arguments under other keys are an error."""
    if not isinstance(value, dict):
        raise CallSyntaxError(_NO_CALL, end)
    only_names_a_tool = value.keys() <= {"name", "id", "type"}
    arguments = value.get("arguments", value.get("parameters", {} if only_names_a_tool else None))
    return checked_call(value.get("name"), arguments, end, value.get("id"))


def read_arguments(
    pattern: re.Pattern[str], text: str, position: int, parameters: Mapping[str, Any]
) -> tuple[dict[str, Any], int]:
    """Read consecutive matches of `pattern`, whose groups are a key and a value. Also return their end."""
    arguments: dict[str, Any] = {}
    while True:
        match = pattern.match(text, position)
        if not match:
            return arguments, position
        key = match[1].strip()
        arguments[key] = _coerce(match[2], key, parameters)
        position = match.end()


def _coerce(text: str, key: str, parameters: Mapping[str, Any]) -> Any:
    """Convert a value that was written without quotes to the type that the tool's schema gives it.

    A value that does not fit stays text, for the tool to refuse.
    """
    types = _types((parameters.get("properties") or {}).get(key), parameters)
    if types == {"string"}:
        return text
    try:
        value = literal(text.strip())
    except LITERAL_ERRORS:
        return text
    if "number" in types:
        types.add("integer")
    if "string" in types and (isinstance(value, str) or _JSON_TYPES[type(value)] not in types):
        return text
    return value


def literal(text: str) -> Any:
    """Parse JSON, or a Python literal, as which some templates render `True`, `None` and objects."""
    try:
        return _DECODER.decode(text)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))


def _types(schema: Any, root: Mapping[str, Any], seen: tuple[str, ...] = ()) -> set[str]:
    """Return the JSON types that a schema allows. An empty set allows any."""
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type") or []
    types = {declared} if isinstance(declared, str) else set(declared)
    choices = [schema["const"]] if "const" in schema else schema.get("enum") or []
    types |= {_JSON_TYPES.get(type(choice), "string") for choice in choices}
    for keyword in ("anyOf", "oneOf", "allOf"):
        for alternative in schema.get(keyword) or []:
            types |= _types(alternative, root, seen)
    reference = schema.get("$ref")
    if reference and reference not in seen:
        definitions = root.get("$defs") or root.get("definitions") or {}
        types |= _types(definitions.get(reference.rpartition("/")[2]), root, (*seen, reference))
    return types
