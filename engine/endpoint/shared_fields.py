"""The parts of a request that chat completions and the Responses API share: text, tools and tool choice."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from rlctl.engine.endpoint.validation import Name, Schema, invalid, parse, type_of

Content = str | list[Any]
Tools = Annotated[list[Any], Meta(max_length=1024)]
ToolMode = Literal["auto", "none", "required"]
# Chat templates walk a tool's schema by recursion.
MAX_SCHEMA_DEPTH = 64

IGNORED = frozenset(
    {
        "metadata",
        "model",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "moderation": (),
    "presence_penalty": (0,),
    "top_logprobs": (0,),
}
# The Agents SDK sends these values unasked, for its default model and for other names of GPT-5.
REASONING_EFFORTS = ("medium", "low", "none")
VERBOSITIES = ("medium", "low")


class _TextPart(Schema):
    type: str
    text: str

    ignored = frozenset(
        {"annotations", "cache_control", "id", "index", "logprobs", "parsed", "prompt_cache_breakpoint"}
    )


class Function(Schema):
    name: Name
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class StreamOptions(Schema):
    include_usage: bool = False

    ignored = frozenset({"include_obfuscation"})


def text_of(content: Content, place: str, part_types: tuple[str, ...]) -> str:
    """Return the text of a message's content. Parts are joined with nothing between them."""
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        part_place = f"{place}[{index}]"
        type_of(part, part_place, part_types)
        texts.append(parse(_TextPart, part, part_place).text)
    return "".join(texts)


def tool_definition(function: Function, place: str) -> dict[str, Any]:
    """Return a function as an entry of `ChatRequest.tools`, with the same keys in the same order always."""
    parameters = function.parameters or {"type": "object", "properties": {}}
    if _is_too_deep(parameters):
        raise invalid(f"{place}.parameters", f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    return {
        "type": "function",
        "function": {"name": function.name, "description": function.description, "parameters": parameters},
    }


def check_tool_choice(mode: ToolMode, required_tool: str | None, tools: list[dict[str, Any]]) -> None:
    if mode == "required" and not tools:
        raise invalid("tool_choice", "a tool call is required, but the request has no tools")
    if required_tool is not None and all(tool["function"]["name"] != required_tool for tool in tools):
        raise invalid("tool_choice", f"{required_tool!r} is not among the request's tools")


def _is_too_deep(schema: dict[str, Any]) -> bool:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True
