"""The keys of a chat message, and the error for a message that a template would not print."""

from typing import Any

from rlctl.engine.common.trajectory import Messages


class Unprinted(Exception):
    """Why a row is refused: the chat template would leave a part of it out."""

    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = cause, fix


Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Each template reads one of these, so a message has its reasoning under all of them."""

PREFILL = "prefix"
"""True in an assistant's message that the completion continues, as in Mistral's and DeepSeek's APIs."""


def with_prefills_joined(messages: Messages) -> Messages:
    """A prefill and the completion that continues it are one turn."""
    joined: Messages = []
    for message in messages:
        if joined and joined[-1].get(PREFILL) and message["role"] == "assistant":
            prefill = {name: value for name, value in joined.pop().items() if name != PREFILL}
            joined.append(prefill | message | {"content": prefill["content"] + (message["content"] or "")})
        else:
            joined.append(message)
    return joined
