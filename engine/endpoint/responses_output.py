"""Builds a response of the Responses API, and the items of its output."""

from typing import Any, Literal

from rlctl.engine.endpoint.responses_input import REASONING_PREFIX
from rlctl.engine.endpoint.responses_request import ResponsesRequest
from rlctl.engine.endpoint.types import ChatResult, ToolCall

TextKind = Literal["reasoning", "message"]
Json = dict[str, Any]


def response_in_progress(request: ResponsesRequest, result: ChatResult, model: str, created: int) -> Json:
    chat = request.chat
    named_tool = {"type": "function", "name": chat.required_tool}
    return {
        "id": f"resp_{result.id}",
        "object": "response",
        "created_at": created,
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "max_output_tokens": chat.max_tokens,
        "parallel_tool_calls": chat.parallel_tool_calls,
        "text": {"format": {"type": "text"}},
        "tool_choice": named_tool if chat.required_tool else chat.tool_choice,
        "tools": [{"type": "function", **tool["function"], "strict": False} for tool in chat.tools],
    }


def final_fields(result: ChatResult) -> Json:
    """Return the fields in which a finished response differs from a response in progress."""
    choice = result.choices[0]
    output = [text_item(kind, result, text) for kind, text in texts_of(result).items()]
    output += [call_item(result, index, call) for index, call in enumerate(choice.message.tool_calls)]
    is_cut_off = _is_incomplete(result)
    return {
        "status": "incomplete" if is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "output": output,
        "usage": {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": choice.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": result.prompt_tokens + choice.completion_tokens,
        },
    }


def texts_of(result: ChatResult) -> dict[TextKind, str]:
    """Return the text of each item that has text. Without tool calls, even an empty message is an item."""
    message = result.choices[0].message
    texts: dict[TextKind, str] = {}
    if message.reasoning:
        texts["reasoning"] = message.reasoning
    if message.content or not message.tool_calls:
        texts["message"] = message.content
    return texts


def text_part(kind: TextKind, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def text_item(kind: TextKind, result: ChatResult, text: str) -> Json:
    content = [text_part(kind, text)]
    if kind == "reasoning":
        return {
            "type": "reasoning",
            "id": f"rs_{result.id}",
            "summary": [],
            "content": content,
            "encrypted_content": REASONING_PREFIX + text if text else None,
        }
    return {
        "type": "message",
        "id": f"msg_{result.id}",
        "role": "assistant",
        "status": "incomplete" if _is_incomplete(result) else "completed",
        "content": content,
    }


def call_item(result: ChatResult, index: int, call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "id": f"fc_{result.id}_{index}",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
        "status": "completed",
    }


def _is_incomplete(result: ChatResult) -> bool:
    """A training run's own limit is not reported, because the Agents SDK raises at an incomplete response.

    The episode would be an error and leave its group, and nothing would teach the model to be shorter.
    """
    choice = result.choices[0]
    return choice.finish == "length" and not choice.is_capped
