"""Reads the JSON body of a request, within a size limit."""

import zlib
from typing import Any

import msgspec
from aiohttp import web

from rlctl.engine.endpoint.types import ApiError

MAX_BODY_BYTES = 16 * 2**20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read_json(request: web.Request) -> Any:
    """Return the decoded body. Its strings are valid Unicode, since msgspec refuses a lone surrogate."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None
    except web.RequestPayloadError:
        raise ApiError("The request's body is incomplete. Send the request again.") from None
    body = _decompress(body, request.headers.get("Content-Encoding", "identity").lower())
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(
            f"The request's body is not JSON with valid Unicode text: {error}.", code="invalid_json"
        ) from None
    except RecursionError:
        raise ApiError("The request's JSON is nested too deeply.", code="invalid_json") from None


def _decompress(body: bytes, encoding: str) -> bytes:
    # aiohttp's own decompression would go on inflating a refused body, on the event loop, to drain it.
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise ApiError(
            f"The Content-Encoding {encoding[:40]!a} is not supported. Use gzip, deflate or none.", status=415
        )
    try:
        body = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise ApiError(f"The request's body is not valid {encoding} data.") from None
    if len(body) > MAX_BODY_BYTES:
        raise _too_large()
    return body


def _too_large() -> ApiError:
    return ApiError(
        f"The request's body is larger than {MAX_BODY_BYTES // 2**20} MiB. Send fewer or shorter messages.",
        code="request_too_large",
        status=413,
    )
