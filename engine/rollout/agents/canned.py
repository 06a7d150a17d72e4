"""A stand-in for the model, which `check` plays an episode against."""

import json
from collections.abc import AsyncIterator
from typing import Any

from rlctl.engine.endpoint.types import ApiError, ChatMessage, ChatRequest, ChatResult, Choice, ToolCall

CANNED_TEXT = "A completion."
_FINAL_WORDS = ("final", "answer", "finish", "submit", "done")
_VALUES: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "null": None}
_MAX_DEPTH = 8


class CannedBackend:
    """Answers every call with the same text, or with a tool call if the request requires one."""

    def __init__(self, max_calls: int, text: str = CANNED_TEXT) -> None:
        self._max_calls = max_calls
        self._text = text
        self.calls = 0
        self.refusal = ""
        """Once this is set, every call is refused with it."""

    async def complete(self, request: ChatRequest) -> AsyncIterator[ChatResult]:
        self.calls += request.n
        if self.calls > self._max_calls:
            self.refusal = (
                self.refusal or f"An episode may ask for {self._max_calls} completions (agent.max_calls)."
            )
        if self.refusal:
            raise ApiError(self.refusal)
        choice = Choice(ChatMessage("assistant", self._text), "stop", 1)
        if request.tool_choice == "required" and request.tools:
            choice = Choice(ChatMessage("assistant", "", tool_calls=(self._call(request),)), "tool_calls", 1)
        yield ChatResult(f"canned{self.calls}", [choice] * request.n, 1)

    def note_refusal(self, error: ApiError) -> None:
        """`CallWatch` keeps the refusal that an episode's error shows."""

    def _call(self, request: ChatRequest) -> ToolCall:
        """Call the required tool, or else a tool that seems to end the agent's loop."""
        functions = {tool["function"]["name"]: tool["function"] for tool in request.tools}
        final = [name for word in _FINAL_WORDS for name in functions if word in name.lower()]
        name = request.required_tool or next(iter(final or functions))
        schema = functions[name].get("parameters") or {}
        arguments = self._example(schema | {"type": "object"}, schema)
        return ToolCall(f"call_{self.calls}", name, json.dumps(arguments))

    def _example(self, schema: Any, root: dict[str, Any], depth: int = 0) -> Any:
        """Return a value that fits a JSON schema's types and choices."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return self._text
        if "$ref" in schema:
            return self._example(
                root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), root, depth + 1
            )
        if alternatives := schema.get("anyOf") or schema.get("oneOf"):
            return self._example(alternatives[0], root, depth + 1)
        if "const" in schema or schema.get("enum"):
            return schema["const"] if "const" in schema else schema["enum"][0]
        kind = schema.get("type") or "string"
        kind = kind[0] if isinstance(kind, list) else kind
        if kind == "object":
            properties = schema.get("properties", {})
            return {
                key: self._example(properties.get(key), root, depth + 1) for key in schema.get("required", ())
            }
        return _VALUES.get(kind, self._text)
