"""Reads a request to the Responses API."""

from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from rlctl.engine.endpoint import shared_fields as shared
from rlctl.engine.endpoint.responses_input import read_input
from rlctl.engine.endpoint.responses_store import ResponseStore
from rlctl.engine.endpoint.types import ChatMessage, ChatRequest
from rlctl.engine.endpoint.validation import (
    MAX_MESSAGES,
    Name,
    Schema,
    Temperature,
    TokenLimit,
    TopP,
    invalid,
    parse,
    type_of,
    unsupported,
)


class ResponsesRequest(NamedTuple):
    chat: ChatRequest
    conversation: list[ChatMessage]
    """The messages without `instructions`, which a later response does not inherit."""
    instructions: str | None
    previous_response_id: str | None


class _Request(Schema):
    input: str | Annotated[list[Any], Meta(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: Name | None = None
    tools: shared.Tools = []
    tool_choice: shared.ToolMode | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenLimit | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}
    include: list[str] = []
    reasoning: dict[str, Any] = {}
    text: dict[str, Any] = {}

    # `max_tool_calls` limits only the calls to hosted tools.
    ignored = shared.IGNORED | {"max_tool_calls", "storage_routing"}
    neutral = shared.NEUTRAL | {
        "access_programs": (),
        "background": (False,),
        "background_options": (),
        "context_management": ([],),
        "conversation": (),
        "image": (),
        "prompt": (),
        "truncation": ("disabled",),
    }


class _ReasoningOptions(Schema):
    ignored = frozenset({"generate_summary", "summary"})
    neutral = {"context": ("auto",), "effort": shared.REASONING_EFFORTS, "mode": ("standard",)}


class _TextOptions(Schema):
    neutral = {"format": ({"type": "text"},), "verbosity": shared.VERBOSITIES}


class _Tool(shared.Function, kw_only=True):
    """An entry of `tools`, or the named tool of `tool_choice`."""

    type: str

    neutral = {
        "allowed_callers": (["direct"],),
        "async": (False,),
        "defer_loading": (False,),
    }
    ignored = frozenset({"output_schema"})


def read_responses_request(body: Any, is_retry: bool, store: ResponseStore) -> ResponsesRequest:
    fields = parse(_Request, body, "")
    _check_options(fields)
    tools = [
        shared.tool_definition(_function(tool, f"tools[{index}]"), f"tools[{index}]")
        for index, tool in enumerate(fields.tools)
    ]
    mode, required_tool = _tool_choice(fields.tool_choice)
    shared.check_tool_choice(mode, required_tool, tools)
    conversation = read_input(fields.input)
    if fields.previous_response_id is not None:
        conversation = store.get(fields.previous_response_id) + conversation
    system = [ChatMessage("system", fields.instructions)] if fields.instructions else []
    if not conversation and not system:
        raise invalid("input", "the request has no messages")
    request = ChatRequest(
        messages=system + conversation,
        tools=tools,
        tool_choice=mode,
        required_tool=required_tool,
        parallel_tool_calls=fields.parallel_tool_calls,
        max_tokens=fields.max_output_tokens,
        temperature=fields.temperature,
        top_p=fields.top_p,
        stream=fields.stream,
        is_retry=is_retry,
    )
    return ResponsesRequest(request, conversation, fields.instructions, fields.previous_response_id)


def _check_options(fields: _Request) -> None:
    parse(shared.StreamOptions, fields.stream_options, "stream_options")
    parse(_ReasoningOptions, fields.reasoning, "reasoning")
    parse(_TextOptions, fields.text, "text")
    # The other values concern hosted tools, or ask for `encrypted_content`, which is always there.
    if "message.output_text.logprobs" in fields.include:
        raise unsupported("include", "Remove message.output_text.logprobs from it.")


def _function(tool: Any, place: str) -> shared.Function:
    type_of(tool, place, ("function",))
    return parse(_Tool, tool, place)


def _tool_choice(choice: shared.ToolMode | dict[str, Any]) -> tuple[shared.ToolMode, str | None]:
    if isinstance(choice, str):
        return choice, None
    return "required", _function(choice, "tool_choice").name
