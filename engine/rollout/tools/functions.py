"""Adapts the user's typed function as a tool: pydantic gives its schema, and validates each call."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import docstring_parser
from pydantic import TypeAdapter, validate_call
from pydantic.json_schema import GenerateJsonSchema

from rlctl.engine.rollout.tools.adapters import Adapter, ToolResult
from rlctl.engine.rollout.tools.observations import as_text
from rlctl.system.user_code import load_callable

if TYPE_CHECKING:
    from rlctl.config.schema.tool import FunctionTool


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Return a function's tool schema in OpenAI's format. Its docstring may be in any of the usual styles."""
    for param in inspect.signature(function).parameters.values():
        is_named = param.kind in (param.POSITIONAL_OR_KEYWORD, param.KEYWORD_ONLY)
        if param.annotation is param.empty or not is_named:
            raise TypeError(f"the parameter {param.name!r} of {name} must have a type, and be passed by name")
    parameters = TypeAdapter(function).json_schema(schema_generator=_SchemaWithoutTitles)  # type: ignore[arg-type]
    parameters.pop("additionalProperties", None)
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    for entry in docstring.params:
        if entry.arg_name in parameters["properties"] and entry.description:
            parameters["properties"][entry.arg_name].setdefault("description", entry.description)
    body = {"name": name, "description": (docstring.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": body}


class FunctionAdapter(Adapter):
    def __init__(self, settings: "FunctionTool") -> None:
        function = load_callable(Path(settings.path), settings.function)
        super().__init__([function])
        self.schemas = [schema_of(settings.function, function)]
        self._function = validate_call(function)

    def execute(self, name: str, arguments: dict[str, Any], extra_info: Any) -> ToolResult:
        return ToolResult(as_text(self.resolve(self._function(**arguments))))
