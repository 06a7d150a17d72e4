"""Writes a chat completion, whole or as a stream of chunks."""

import time
from collections import defaultdict
from typing import Any

from rlctl.engine.endpoint.reply import error_body, new_suffix, server_sent_event
from rlctl.engine.endpoint.types import ApiError, ChatMessage, ChatResult, ToolCall


class ChatReply:
    def __init__(self, model: str, include_usage: bool) -> None:
        self._model = model
        self._include_usage = include_usage
        self._created = int(time.time())
        self._sent_content: dict[int, str] = {}
        self._sent_reasoning: dict[int, str] = defaultdict(str)

    def body(self, result: ChatResult) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                "message": _message(choice.message),
                "finish_reason": choice.finish,
                "logprobs": None,
            }
            for index, choice in enumerate(result.choices)
        ]
        return self._envelope(result, "chat.completion", choices) | {"usage": _usage(result)}

    def progress(self, snapshot: ChatResult) -> bytes:
        chunks = []
        for index, choice in enumerate(snapshot.choices):
            if index not in self._sent_content:
                self._sent_content[index] = ""
                chunks.append(self._chunk(snapshot, index, {"role": "assistant", "content": ""}))
            reasoning = new_suffix(self._sent_reasoning[index], choice.message.reasoning)
            if reasoning:
                self._sent_reasoning[index] += reasoning
                chunks.append(self._chunk(snapshot, index, _reasoning(reasoning)))
            content = new_suffix(self._sent_content[index], choice.message.content)
            if content:
                self._sent_content[index] += content
                chunks.append(self._chunk(snapshot, index, {"content": content}))
        return b"".join(chunks)

    def end(self, result: ChatResult) -> bytes:
        chunks = []
        for index, choice in enumerate(result.choices):
            for position, call in enumerate(choice.message.tool_calls):
                delta = {"tool_calls": [{"index": position, **_tool_call(call)}]}
                chunks.append(self._chunk(result, index, delta))
            chunks.append(self._chunk(result, index, {}, choice.finish))
        if self._include_usage:
            chunk = self._envelope(result, "chat.completion.chunk", []) | {"usage": _usage(result)}
            chunks.append(server_sent_event(chunk))
        return b"".join(chunks) + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return server_sent_event(error_body(error))

    def _chunk(
        self, result: ChatResult, index: int, delta: dict[str, Any], finish: str | None = None
    ) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": finish, "logprobs": None}
        return server_sent_event(self._envelope(result, "chat.completion.chunk", [choice]))

    def _envelope(self, result: ChatResult, kind: str, choices: list[Any]) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{result.id}",
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }


def _message(message: ChatMessage) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": "assistant", "content": message.content, "refusal": None}
    if message.reasoning:
        fields |= _reasoning(message.reasoning)
    if message.tool_calls:
        fields["content"] = message.content or None
        fields["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    return fields


def _reasoning(text: str) -> dict[str, Any]:
    """OpenAI's API has no such field, and clients of other servers read either of these two."""
    return {"reasoning_content": text, "reasoning": text}


def _tool_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _usage(result: ChatResult) -> dict[str, int]:
    completion_tokens = sum(choice.completion_tokens for choice in result.choices)
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": result.prompt_tokens + completion_tokens,
    }
