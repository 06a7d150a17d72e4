"""Turns a completion's text into the assistant's message of a chat response."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from rlctl.engine.chat.tool_calls import Call, Format, parameter_schemas, parse_turn
from rlctl.engine.endpoint.types import ApiError, ChatMessage, ChatRequest, ToolCall
from rlctl.engine.rollout.agents.history import shown_tools
from rlctl.text.thinking import CLOSE, OPEN

_LONGEST_MARK_CHARS = 24


class Reply(NamedTuple):
    message: ChatMessage
    is_whole: bool
    """Whether the message holds all that the model wrote, so that its tokens can stand for the message."""
    malformed_calls: int = 0
    calls: Sequence[Call] = ()
    cut_characters: int = 0
    """The length of the stop string that ended the completion, and of what followed in the same token."""


def split_thinking(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer. An answer with no thinking before it keeps its white space."""
    thinking, closing, answer = text.partition(CLOSE)
    if closing:
        return thinking.strip().removeprefix(OPEN).strip(), answer.lstrip("\n")
    if text.lstrip().startswith(OPEN):
        return text.strip().removeprefix(OPEN).strip(), ""
    return "", text


def find_stop(answer: str, stops: Sequence[str], start: int) -> int | None:
    """Return the position of the first stop string in an answer, from `start` on."""
    positions = (answer.find(stop, start) for stop in stops)
    return min((position for position in positions if position >= 0), default=None)


def parse_reply(text: str, opening: str, request: ChatRequest, tool_format: Format, id: str) -> Reply:
    """`opening` is the start of the answer, if that was written for the model to force a call."""
    reasoning, answer = split_thinking(text)
    stop = find_stop(answer, request.stop, len(opening))
    reply = _parse_answer(answer[:stop], reasoning, opening, request, tool_format, id)
    return reply if stop is None else reply._replace(is_whole=False, cut_characters=len(answer) - stop)


def _parse_answer(
    answer: str, reasoning: str, opening: str, request: ChatRequest, tool_format: Format, id: str
) -> Reply:
    as_text = ChatMessage("assistant", answer, reasoning)
    if not shown_tools(request):
        return Reply(as_text, True)

    try:
        turn = parse_turn(answer, tool_format, parameter_schemas(request.tools))
    except (TypeError, AttributeError) as error:  # some formats read their arguments' types from the schema
        raise ApiError(f"One of the `tools` has an invalid JSON schema: {error}", param="tools") from None
    calls = [call for call in turn.calls if isinstance(call, Call)]
    malformed = len(turn.calls) - len(calls)
    if not calls:
        names = required_tools(request)
        if len(names) != 1:
            return Reply(as_text, True, malformed)
        forced = ToolCall(f"call_{id}0", names[0], answer.removeprefix(opening))
        return Reply(ChatMessage("assistant", "", reasoning, (forced,)), False, 1)
    kept = calls if request.parallel_tool_calls else calls[:1]
    tool_calls = tuple(
        ToolCall(
            f"call_{id}{index}",
            *map(_escape_surrogates, (call.name, json.dumps(call.arguments, ensure_ascii=False))),
        )
        for index, call in enumerate(kept)
    )
    is_whole = len(kept) == len(turn.calls)
    return Reply(ChatMessage("assistant", turn.text, reasoning, tool_calls), is_whole, malformed, kept)


def _escape_surrogates(text: str) -> str:
    """Write half a surrogate pair as the JSON escape that the model wrote, since UTF-8 cannot encode it."""
    return text.encode(errors="backslashreplace").decode()


def partial_message(text: str, request: ChatRequest, tool_format: Format) -> ChatMessage:
    """Return the part of an unfinished completion that no later token can change.

    The last characters are held back, since they may begin a stop string, a tag or a call.
    """
    held_back = max([_LONGEST_MARK_CHARS, *map(len, request.stop)])
    reasoning, answer = split_thinking(text)
    if not answer:
        return ChatMessage("assistant", "", reasoning[:-held_back].rstrip())
    end = len(answer) - held_back
    if shown_tools(request) and (call := tool_format.start.search(answer)):
        end = min(end, call.start())
    return ChatMessage("assistant", answer[: max(0, end)].rstrip(), reasoning)


def required_tools(request: ChatRequest) -> list[str]:
    """Return the tools of which the model must call one. With no such requirement, the list is empty."""
    if request.tool_choice != "required":
        return []
    return [request.required_tool] if request.required_tool else list(parameter_schemas(request.tools))
