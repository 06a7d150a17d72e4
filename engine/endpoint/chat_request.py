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
    TopP,
    invalid,
    parse,
    parse_each,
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
    top_p: TopP | None = None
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


class _CalledFunction(Schema):
    name: Name
    arguments: str

    ignored = frozenset({"parsed_arguments"})


class _ToolCall(Schema):
    id: str
    function: _CalledFunction
    type: Literal["function"] = "function"

    ignored = frozenset({"index"})
    nested = {"function": _CalledFunction}


class _Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: shared.Content | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: Any = None
    annotations: Any = None
    audio: None = None
    function_call: None = None

    ignored = frozenset({"cache_control", "parsed", "provider_specific_fields"})
    neutral = {"audio": (), "function_call": ()}
    nested = {"tool_calls": _ToolCall}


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
    messages = parse_each(_Message, fields.messages, "messages")
    request = ChatRequest(
        messages=[_message(message, index) for index, message in enumerate(messages)],
        tools=tools,
        tool_choice=mode,
        required_tool=required_tool,
        parallel_tool_calls=fields.parallel_tool_calls,
        stop=(fields.stop,) if isinstance(fields.stop, str) else fields.stop,
        n=fields.n,
        max_tokens=min(limits, default=None),
        temperature=fields.temperature,
        top_p=fields.top_p,
        seed=fields.seed,
        stream=fields.stream,
        is_retry=is_retry,
    )
    return request, parse(shared.StreamOptions, fields.stream_options, "stream_options")


def _message(message: _Message, index: int) -> ChatMessage:
    content = message.content or message.refusal or ""
    if not isinstance(content, str):
        content = shared.text_of(content, f"messages[{index}].content", ("text",))
    reasoning = message.reasoning_content or message.reasoning or ""
    if message.role == "assistant":
        calls = tuple(map(_tool_call, message.tool_calls)) if message.tool_calls else ()
        return ChatMessage("assistant", content, reasoning, calls)
    if reasoning or message.tool_calls:
        raise invalid(f"messages[{index}].role", "only an assistant message may have reasoning or tool calls")
    if message.role == "tool":
        if message.tool_call_id is None:
            raise invalid(f"messages[{index}].tool_call_id", "a tool message needs the id of its call")
        return ChatMessage("tool", content, tool_call_id=message.tool_call_id)
    return ChatMessage("user" if message.role == "user" else "system", content)


def _tool_call(call: _ToolCall) -> ToolCall:
    return ToolCall(call.id, call.function.name, call.function.arguments)


def _function(tool: Any, place: str) -> shared.Function:
    type_of(tool, place, ("function",))
    return parse(shared.Function, parse(_Tool, tool, place).function, f"{place}.function")


def _tool_choice(choice: shared.ToolMode | dict[str, Any]) -> tuple[shared.ToolMode, str | None]:
    if isinstance(choice, str):
        return choice, None
    return "required", _function(choice, "tool_choice").name
