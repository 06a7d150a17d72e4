"""The interface between the server and a wire format, and the pieces of output that the formats share."""

from typing import Any, Protocol

import msgspec

from rlctl.engine.endpoint.types import ApiError, ChatResult


class Reply(Protocol):
    """Writes the answer to one request, as one JSON body or as server-sent events."""

    def body(self, result: ChatResult) -> dict[str, Any]:
        """Return the answer to a request that does not stream."""

    def progress(self, snapshot: ChatResult) -> bytes:
        """Return the events for the text that is new in `snapshot`."""

    def end(self, result: ChatResult) -> bytes:
        """Return the events that end the stream. `progress` has already seen `result`."""

    def failure(self, error: ApiError) -> bytes:
        """Return the events that end a stream whose backend failed after its first snapshot."""


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    message = error.message.encode(errors="backslashreplace").decode()
    if error.code == "context_length_exceeded" and error.code not in message:
        message += f" ({error.code})"  # LangChain looks for this code in the message.
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def server_sent_event(data: dict[str, Any], name: str | None = None) -> bytes:
    event = b"data: %b\n\n" % msgspec.json.encode(data)
    return b"event: %b\n%b" % (name.encode(), event) if name else event


def new_suffix(sent: str, text: str) -> str:
    """Return what `text` adds to `sent`. A stream cannot take text back, so a rewrite adds nothing."""
    return text[len(sent) :] if text.startswith(sent) else ""
