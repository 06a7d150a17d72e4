"""Writes a response of the Responses API, whole or as a stream of events."""

import time
from dataclasses import dataclass
from typing import Any

from rlctl.engine.endpoint.reply import error_body, new_suffix, server_sent_event
from rlctl.engine.endpoint.responses_output import (
    Json,
    TextKind,
    call_item,
    final_fields,
    response_in_progress,
    text_item,
    text_part,
    texts_of,
)
from rlctl.engine.endpoint.responses_request import ResponsesRequest
from rlctl.engine.endpoint.responses_store import ResponseStore
from rlctl.engine.endpoint.types import ApiError, ChatResult


@dataclass
class _OpenItem:
    kind: TextKind
    place: Json
    """The fields by which an event names the item's one part."""
    sent: str = ""


class ResponsesReply:
    """A stream has one item open at a time, as clients expect. The last event has the whole response."""

    def __init__(self, model: str, request: ResponsesRequest, store: ResponseStore) -> None:
        self._model = model
        self._request = request
        self._store = store
        self._created = int(time.time())
        self._events: list[bytes] = []
        self._sequence_number = 0
        self._begun: list[TextKind] = []
        self._open: _OpenItem | None = None

    def body(self, result: ChatResult) -> Json:
        response = self._in_progress(result) | final_fields(result)
        self._store.put(response["id"], [*self._request.conversation, result.choices[0].message])
        return response

    def progress(self, snapshot: ChatResult) -> bytes:
        if self._sequence_number == 0:
            response = self._in_progress(snapshot)
            self._emit("response.created", response=response)
            self._emit("response.in_progress", response=response)
        for kind, text in texts_of(snapshot).items():
            if text and kind not in self._begun:
                self._begin_text(kind, snapshot)
            if self._open is not None and self._open.kind == kind:
                self._extend_text(self._open, text)
        return self._flush()

    def end(self, result: ChatResult) -> bytes:
        if "message" in texts_of(result) and "message" not in self._begun:
            self._begin_text("message", result)
        self._close_text(result)
        for index, call in enumerate(result.choices[0].message.tool_calls):
            self._emit_call(call_item(result, index, call), len(self._begun) + index)
        response = self.body(result)
        self._emit(f"response.{response['status']}", response=response)
        return self._flush()

    def failure(self, error: ApiError) -> bytes:
        # The API documents the flat fields, and the openai client raises only if `error` is present.
        body = error_body(error)["error"]
        self._emit("error", message=body["message"], code=error.code, param=error.param, error=body)
        return self._flush()

    def _in_progress(self, result: ChatResult) -> Json:
        return response_in_progress(self._request, result, self._model, self._created)

    def _begin_text(self, kind: TextKind, result: ChatResult) -> None:
        self._close_text(result)
        output_index = len(self._begun)
        item = text_item(kind, result, "")
        item["content"] = []
        if kind == "message":
            item["status"] = "in_progress"
        place = {"item_id": item["id"], "output_index": output_index, "content_index": 0}
        self._emit("response.output_item.added", output_index=output_index, item=item)
        self._emit("response.content_part.added", **place, part=text_part(kind, ""))
        self._begun.append(kind)
        self._open = _OpenItem(kind, place)

    def _extend_text(self, item: _OpenItem, text: str) -> None:
        delta = new_suffix(item.sent, text)
        if delta:
            item.sent += delta
            self._emit_text(item, "delta", delta=delta)

    def _close_text(self, result: ChatResult) -> None:
        item = self._open
        if item is None:
            return
        self._open = None
        text = texts_of(result).get(item.kind, "")
        self._emit_text(item, "done", text=text)
        self._emit("response.content_part.done", **item.place, part=text_part(item.kind, text))
        whole = text_item(item.kind, result, text)
        self._emit("response.output_item.done", output_index=item.place["output_index"], item=whole)

    def _emit_text(self, item: _OpenItem, stage: str, **fields: str) -> None:
        if item.kind == "reasoning":
            self._emit(f"response.reasoning_text.{stage}", **item.place, **fields)
        else:
            self._emit(f"response.output_text.{stage}", **item.place, **fields, logprobs=[])

    def _emit_call(self, item: Json, output_index: int) -> None:
        place = {"item_id": item["id"], "output_index": output_index}
        arguments = item["arguments"]
        empty = item | {"arguments": "", "status": "in_progress"}
        self._emit("response.output_item.added", output_index=output_index, item=empty)
        self._emit("response.function_call_arguments.delta", **place, delta=arguments)
        self._emit("response.function_call_arguments.done", **place, name=item["name"], arguments=arguments)
        self._emit("response.output_item.done", output_index=output_index, item=item)

    def _emit(self, kind: str, /, **fields: Any) -> None:
        event = {"type": kind, "sequence_number": self._sequence_number, **fields}
        self._events.append(server_sent_event(event, kind))
        self._sequence_number += 1

    def _flush(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events
