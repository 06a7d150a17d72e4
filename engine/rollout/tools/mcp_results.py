"""Converts an MCP server's tools and results, which an OpenEnv server may also have, for the model."""

import json
from typing import Any

from rlctl.engine.rollout.tools.adapters import ToolResult
from rlctl.engine.rollout.tools.observations import NotText


def tool_schema(name: str, description: str | None, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's schema in OpenAI's format."""
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def tool_result(content: list[dict[str, Any]], structured: Any, is_error: bool) -> ToolResult:
    """Convert a call's result. Structured content is used if there is no text, which usually repeats it."""
    try:
        text = "\n".join(map(_text_of, content))
    except NotText as error:
        return ToolResult(str(error), failed=True, unreadable=True)
    if not text and structured is not None:
        text = json.dumps(structured, ensure_ascii=False)
    if is_error:
        return ToolResult(text if text.startswith("Error:") else f"Error: {text}", failed=True)
    return ToolResult(text)


def _text_of(part: dict[str, Any]) -> str:
    kind = part.get("type")
    if kind == "text":
        return str(part["text"])
    if kind == "resource" and part["resource"].get("text") is not None:
        return str(part["resource"]["text"])
    if kind == "resource_link":
        link = {key: part[key] for key in ("name", "uri", "description") if part.get(key)}
        return json.dumps(link, ensure_ascii=False)
    raise NotText("a binary resource" if kind == "resource" else f"a content part of type {kind!r}")
