"""What several formats read alike: JSON at a position, a closing mark, and values typed by a schema."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from rlctl.engine.chat.tool_calls import NOT_CLOSED, TOO_DEEP, Call, CallSyntaxError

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


def past(mark: str, text: str, position: int, cause: str = NOT_CLOSED) -> int:
    """The position after a mark that must come next, white space aside."""
    position = skip_space(text, position)
    if not text.startswith(mark, position):
        raise CallSyntaxError(cause, position)
    return position + len(mark)


def json_at(text: str, position: int) -> tuple[Any, int]:
    """The JSON value that begins at a position, and its end. A mark inside a string is part of the string."""
    try:
        return _DECODER.raw_decode(text, skip_space(text, position))
    except (ValueError, RecursionError) as error:
        raise CallSyntaxError(f"it is not valid JSON ({getattr(error, 'msg', TOO_DEEP)})") from None


def checked_call(name: Any, arguments: Any, end: int, call_id: Any = "") -> Call:
    """The arguments may be a string of JSON, as OpenAI's API has them."""
    if isinstance(arguments, str):
        try:
            arguments = _DECODER.decode(arguments)
        except (ValueError, RecursionError):
            raise CallSyntaxError(_NO_CALL, end) from None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise CallSyntaxError(_NO_CALL, end)
    return Call(name, arguments, call_id if isinstance(call_id, str) else "")


def call_from_object(value: Any, end: int) -> Call:
    """From an object with `name`, and `arguments` or `parameters`. Arguments elsewhere would be lost."""
    if not isinstance(value, dict):
        raise CallSyntaxError(_NO_CALL, end)
    only_names_a_tool = value.keys() <= {"name", "id", "type"}
    arguments = value.get("arguments", value.get("parameters", {} if only_names_a_tool else None))
    return checked_call(value.get("name"), arguments, end, value.get("id"))


def typed(text: str, key: str, parameters: Mapping[str, Any]) -> Any:
    """A value that was written without quotes, as the type that the tool's schema gives it.

    A value that does not fit stays text, for the tool to refuse.
    """
    types = _types((parameters.get("properties") or {}).get(key), parameters)
    if types == {"string"}:
        return text
    try:
        value = _literal(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if "number" in types:
        types.add("integer")
    if "string" in types and (isinstance(value, str) or _JSON_TYPES[type(value)] not in types):
        return text
    return value


def _literal(text: str) -> Any:
    """JSON, or Python's spelling of it, in which some templates print `True`, `None` and objects."""
    try:
        return _DECODER.decode(text)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))


def _types(schema: Any, root: Mapping[str, Any], seen: tuple[str, ...] = ()) -> set[str]:
    """The JSON types that a schema allows. An empty set allows any."""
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
