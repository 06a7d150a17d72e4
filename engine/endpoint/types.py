"""A chat request and its result, in the one form that chat completions and the Responses API share."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol


class ApiError(Exception):
    """A request is refused. The client gets OpenAI's error body, with these fields."""

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.code, self.status = message, param, code, status


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON text. As in OpenAI's API, a model may write text here that is not valid JSON."""


class ChatMessage(NamedTuple):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""


@dataclass(frozen=True)
class ChatRequest:
    messages: list[ChatMessage]
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Each is `{"type": "function", "function": {"name", "description", "parameters"}}`."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """With `required`, the one tool that the model must call, if the request names it."""
    parallel_tool_calls: bool = True
    stop: tuple[str, ...] = ()
    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stream: bool = False
    is_retry: bool = False
    """Whether the client says that it has sent this request before."""


class Choice(NamedTuple):
    message: ChatMessage
    finish: Literal["stop", "length", "tool_calls"] | None
    """None while the choice is still being generated."""
    completion_tokens: int
    is_capped: bool = False
    """With the finish `length`, whether the limit was a training run's and not the request's."""


class ChatResult(NamedTuple):
    id: str
    """Letters and digits. The ids in a response derive from it, so that a repeated run has the same ids."""
    choices: list[Choice]
    prompt_tokens: int


class ChatBackend(Protocol):
    """The model behind one API key."""

    def complete(self, request: ChatRequest) -> AsyncIterator[ChatResult]:
        """Yield the result. For `stream`, partial results may come first, each with the text so far.

        Raises ApiError before the first result. The caller cancels the call if its client disconnects.
        """

    def note_refusal(self, error: ApiError) -> None:
        """Take note of a request with this key that was refused, by the endpoint or by `complete`."""
