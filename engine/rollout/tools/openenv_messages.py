"""Converts a model's turn to an OpenEnv action, and OpenEnv's observations to what the model is shown."""

import json
from typing import Any

from rlctl.engine.rollout.tools.adapters import ToolResult
from rlctl.engine.rollout.tools.mcp_results import tool_result
from rlctl.engine.rollout.tools.observations import as_text

_SCALARS = ("string", "integer", "number", "boolean")


class InvalidAction(Exception):
    """The model's turn is not an action that the server accepts."""


class ActionFormat:
    """How a turn becomes an action, given the JSON schema of the server's actions."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._definitions = schema.get("$defs", {})
        self._fields = {name: field for name, field in schema["properties"].items() if name != "metadata"}
        self._required = schema.get("required", [])
        self.is_tool_call = self._fields.keys() in (set(), {"type"}, {"type", "tool_name", "arguments"}) and (
            not self._fields or self._fields["type"].get("const") in ("call_tool", "list_tools")
        )
        """Whether the actions are MCP tool calls. The server then declares those, or the bare base class."""
        needed = self._required or list(self._fields)
        self._text_field = needed[0] if len(needed) == 1 and self._is_scalar(needed[0]) else None

    def _is_scalar(self, name: str) -> bool:
        """Whether a field takes text. The server converts text to a number or a boolean by itself."""
        field = self._fields.get(name, {})
        choices = [choice for choice in field.get("anyOf", [field]) if choice.get("type") != "null"]
        resolved = [self._definitions.get(one.get("$ref", "").rpartition("/")[2], one) for one in choices]
        return all(choice.get("type") in _SCALARS for choice in resolved)

    @property
    def instruction(self) -> str:
        """What the model must be told in order to write an action. Plain text needs no instruction."""
        if self._text_field or self.is_tool_call:
            return ""
        schema = {"type": "object", "properties": self._fields, "required": self._required}
        schema |= {"$defs": self._definitions} if self._definitions else {}
        return f"Answer with one action, as a JSON object of this schema: {json.dumps(schema)}"

    def action(self, turn: str) -> dict[str, Any]:
        """Return a turn's action. A JSON object may have text or a code fence around it."""
        if self._text_field:
            return {self._text_field: turn}
        try:
            action: dict[str, Any] = json.JSONDecoder().raw_decode(turn, turn.index("{"))[0]
        except (ValueError, RecursionError):
            raise InvalidAction(f"write a JSON object with the keys: {', '.join(self._fields)}") from None
        return action

    def faults(self, action: dict[str, Any], errors: list[dict[str, Any]]) -> str | None:
        """Describe the server's validation errors, or return None if they are not about the action."""
        names = {*self._fields, *action}
        if not errors or any(error["loc"] and error["loc"][0] not in names for error in errors):
            return None
        return "; ".join(
            f"{'.'.join(map(str, error['loc'])) or 'action'}: {error['msg']}" for error in errors
        )


def shown_part(observation: dict[str, Any]) -> Any:
    """Return an observation without its metadata and unset fields. A lone text or list loses its name."""
    fields = {name: value for name, value in observation.items() if name != "metadata" and value is not None}
    values = list(fields.values())
    if len(values) == 1 and isinstance(values[0], str | list):
        return values[0]
    return fields or None


def call_result(observation: dict[str, Any]) -> ToolResult:
    """Convert the observation that answers an MCP tool call."""
    if error := observation.get("error"):
        return ToolResult(f"Error: {error['message'] if isinstance(error, dict) else error}", failed=True)
    result = observation["result"] if "result" in observation else shown_part(observation)
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return tool_result(result["content"], result.get("structured_content"), bool(result.get("is_error")))
    return ToolResult(as_text("" if result is None else result))
