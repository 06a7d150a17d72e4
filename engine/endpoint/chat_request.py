"""Reads a request for a chat completion."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from rlctl.engine.endpoint import shared_fields as shared
from rlctl.engine.endpoint.types import ChatMessage, ChatRequest, ToolCall
from rlctl.engine.endpoint.validation import (
    MAX_MESSAGES,
    Int64,
    Name,
    Schema,
    Temperature,
    TokenLimit,
    invalid,
    parse,
    type_of,
)

_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]


class _Request(Schema):
    messages: Annotated[list[Any], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: shared.Tools = []
    tool_choice: shared.ToolMode | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    stop: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=64)] = ()
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: Temperature | None = None
    seed: Int64 | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}

    ignored = shared.IGNORED | {"prediction"}
    neutral = shared.NEUTRAL | {
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "logit_bias": ({},),
        "logprobs": (False,),
        "modalities": (["text"],),
        "reasoning_effort": shared.REASONING_EFFORTS,
        "response_format": ({"type": "text"},),
        "verbosity": shared.VERBOSITIES,
        "web_search_options": (),
    }


class _Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: shared.Content | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None

    ignored = frozenset({"annotations", "cache_control", "name", "parsed", "provider_specific_fields"})
    neutral = {"audio": (), "function_call": ()}


class _ToolCall(Schema):
    id: str
    function: Any
    type: Literal["function"] = "function"

    ignored = frozenset({"index"})


class _CalledFunction(Schema):
    name: Name
    arguments: str

    ignored = frozenset({"parsed_arguments"})


class _Tool(Schema):
    """An entry of `tools`, or the named tool of `tool_choice`."""

    type: str
    function: Any

    ignored = frozenset({"cache_control"})


def read_chat_request(body: Any, is_retry: bool) -> tuple[ChatRequest, shared.StreamOptions]:
    fields = parse(_Request, body, "")
    tools = [
        shared.tool_definition(_function(tool, f"tools[{index}]"), f"tools[{index}].function")
        for index, tool in enumerate(fields.tools)
    ]
    mode, required_tool = _tool_choice(fields.tool_choice)
    shared.check_tool_choice(mode, required_tool, tools)
    limits = [limit for limit in (fields.max_tokens, fields.max_completion_tokens) if limit is not None]
    request = ChatRequest(
        messages=[_message(message, f"messages[{index}]") for index, message in enumerate(fields.messages)],
        tools=tools,
        tool_choice=mode,
        required_tool=required_tool,
        parallel_tool_calls=fields.parallel_tool_calls,
        stop=(fields.stop,) if isinstance(fields.stop, str) else fields.stop,
        n=fields.n,
        max_tokens=min(limits, default=None),
        temperature=fields.temperature,
        seed=fields.seed,
        stream=fields.stream,
        is_retry=is_retry,
    )
    return request, parse(shared.StreamOptions, fields.stream_options, "stream_options")


def _message(value: Any, place: str) -> ChatMessage:
    message = parse(_Message, value, place)
    content = message.content or message.refusal or ""
    if not isinstance(content, str):
        content = shared.text_of(content, f"{place}.content", ("text",))
    reasoning = message.reasoning_content or message.reasoning or ""
    if message.role == "assistant":
        return ChatMessage("assistant", content, reasoning, _tool_calls(message.tool_calls, place))
    if reasoning or message.tool_calls:
        raise invalid(f"{place}.role", "only an assistant message may have reasoning or tool calls")
    if message.role == "tool":
        if message.tool_call_id is None:
            raise invalid(f"{place}.tool_call_id", "a tool message needs the id of the call that it answers")
        return ChatMessage("tool", content, tool_call_id=message.tool_call_id)
    return ChatMessage("user" if message.role == "user" else "system", content)


def _tool_calls(values: list[Any] | None, message_place: str) -> tuple[ToolCall, ...]:
    calls = []
    for index, value in enumerate(values or ()):
        place = f"{message_place}.tool_calls[{index}]"
        call = parse(_ToolCall, value, place)
        function = parse(_CalledFunction, call.function, f"{place}.function")
        calls.append(ToolCall(call.id, function.name, function.arguments))
    return tuple(calls)


def _function(tool: Any, place: str) -> shared.Function:
    type_of(tool, place, ("function",))
    return parse(shared.Function, parse(_Tool, tool, place).function, f"{place}.function")


def _tool_choice(choice: shared.ToolMode | dict[str, Any]) -> tuple[shared.ToolMode, str | None]:
    if isinstance(choice, str):
        return choice, None
    return "required", _function(choice, "tool_choice").name
