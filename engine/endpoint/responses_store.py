"""Keeps the latest conversations of one API key, for `previous_response_id`."""

from rlctl.engine.endpoint.types import ApiError, ChatMessage

MAX_RESPONSES = 1024
MAX_CHARS = 32 * 2**20
# What a message costs in memory beside its text, so that empty messages count too.
_CHARS_PER_MESSAGE = 128


class ResponseStore:
    def __init__(self) -> None:
        self._conversations: dict[str, tuple[list[ChatMessage], int]] = {}
        """Each conversation and its size, by response id. The least recently used comes first."""
        self._chars = 0

    def get(self, response_id: str) -> list[ChatMessage]:
        entry = self._conversations.pop(response_id, None)
        if entry is None:
            raise ApiError(
                f"The previous_response_id {response_id!r} is not among this API key's latest responses. "
                "Send the whole conversation as input.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        self._conversations[response_id] = entry
        return entry[0]

    def put(self, response_id: str, conversation: list[ChatMessage]) -> None:
        if response_id in self._conversations:
            self._drop(response_id)
        chars = _size(conversation)
        while self._conversations and (
            len(self._conversations) >= MAX_RESPONSES or self._chars + chars > MAX_CHARS
        ):
            self._drop(next(iter(self._conversations)))
        self._conversations[response_id] = conversation, chars
        self._chars += chars

    def _drop(self, response_id: str) -> None:
        _, chars = self._conversations.pop(response_id)
        self._chars -= chars


def _size(conversation: list[ChatMessage]) -> int:
    chars = _CHARS_PER_MESSAGE * len(conversation)
    for message in conversation:
        chars += len(message.content) + len(message.reasoning) + len(message.tool_call_id)
        for call in message.tool_calls:
            chars += _CHARS_PER_MESSAGE + len(call.id) + len(call.name) + len(call.arguments)
    return chars
