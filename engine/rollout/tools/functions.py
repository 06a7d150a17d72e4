"""The user's typed function as a tool: pydantic gives its schema, and validates each call."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import docstring_parser
from pydantic import TypeAdapter, validate_call
from pydantic.json_schema import GenerateJsonSchema

from rlctl.engine.rollout.tools.adapters import Adapter, Said
from rlctl.engine.rollout.tools.observations import as_text
from rlctl.system.user_code import find

if TYPE_CHECKING:
    from rlctl.config.schema.tool import FunctionTool


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """In OpenAI's form. The docstring may describe parameters in any of the usual styles."""
    for one in inspect.signature(function).parameters.values():
        if one.annotation is one.empty or one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            raise TypeError(f"the parameter {one.name!r} of {name} needs a type, and to be one of its own")
    parameters = TypeAdapter(function).json_schema(schema_generator=_Untitled)  # type: ignore[arg-type]
    parameters.pop("additionalProperties", None)
    words = docstring_parser.parse(inspect.getdoc(function) or "")
    for said in words.params:
        if said.arg_name in parameters["properties"] and said.description:
            parameters["properties"][said.arg_name].setdefault("description", said.description)
    body = {"name": name, "description": (words.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": body}


class Function(Adapter):
    def __init__(self, settings: "FunctionTool") -> None:
        function = find(Path(settings.path), settings.function)
        super().__init__([function])
        self.schemas, self._function = [schema_of(settings.function, function)], validate_call(function)

    def execute(self, name: str, arguments: dict[str, Any], extra_info: Any) -> Said:
        return Said(as_text(self.settled(self._function(**arguments))))
