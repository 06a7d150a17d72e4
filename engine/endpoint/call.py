"""Answers one HTTP request: with JSON, with a backend's stream of events, or with an error."""

from typing import Any

import msgspec
from aiohttp import web

from rlctl.engine.endpoint.reply import Reply, error_body
from rlctl.engine.endpoint.types import ApiError, ChatBackend, ChatRequest, ChatResult


def json_response(body: dict[str, Any], status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def error_response(error: ApiError) -> web.Response:
    response = json_response(error_body(error), error.status)
    if error.status == 500:
        response.headers["x-should-retry"] = "false"
    return response


class Call:
    def __init__(self, http: web.Request) -> None:
        self.http = http
        self._stream: tuple[web.StreamResponse, Reply] | None = None

    @property
    def is_retry(self) -> bool:
        count = self.http.headers.get("x-stainless-retry-count", "")
        return count.isdecimal() and count.strip("0") != ""

    async def complete(self, backend: ChatBackend, request: ChatRequest, reply: Reply) -> web.StreamResponse:
        result = None
        snapshots = backend.complete(request)
        try:
            async for result in snapshots:
                if request.stream:
                    await self._send_progress(reply, result)
        finally:
            if hasattr(snapshots, "aclose"):
                await snapshots.aclose()
        if result is None:
            raise RuntimeError("the model gave no result")
        if self._stream is None:
            return json_response(reply.body(result))
        response, _ = self._stream
        await response.write_eof(reply.end(result))
        return response

    async def fail(self, error: ApiError) -> web.StreamResponse:
        """Answer with an HTTP error, or with an event if the stream has begun and its status is sent."""
        if self._stream is None:
            return error_response(error)
        response, reply = self._stream
        await response.write_eof(reply.failure(error))
        return response

    async def _send_progress(self, reply: Reply, snapshot: ChatResult) -> None:
        events = reply.progress(snapshot)
        if self._stream is None:
            headers = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
            response = web.StreamResponse(headers=headers)
            await response.prepare(self.http)
            self._stream = response, reply
        if events:
            await self._stream[0].write(events)
