"""An HTTP client with retries, which contacts only the addresses that the user named."""

import contextlib
import email.utils
import json
import math
import os
import random
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from email.message import Message
from http.client import HTTPException
from typing import TypeVar

from rlctl.errors import describe
from rlctl.system import liveness
from rlctl.text.display import duration, encodable, plain, truncate_at_word

T = TypeVar("T")
RATE_LIMIT_SECONDS = 600.0
"""How long a server may refuse every request for its rate limit. Most limits are counted by the minute."""
_MAX_BYTES = 2**28
_MAX_ERROR_BYTES = 2**16
_MAX_MESSAGE_LENGTH = 500
_MIN_KEY_LENGTH = 4  # a shorter one is a placeholder, and would match inside words
_MAX_BACKOFF_SECONDS = 60.0
_SILENT_WAIT_SECONDS = 5.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def opener() -> urllib.request.OpenerDirector:
    """Return an opener that treats a redirect as a failure, since the body and any key would go along."""
    return urllib.request.build_opener(_NoRedirects)


class RequestFailed(Exception):
    """A request failed. The text continues a sentence that begins with the server's name."""

    def __init__(self, cause: str, status: int | None = None, message: str = "") -> None:
        super().__init__(f"{cause}: {message}" if message else cause)
        self.cause = cause
        self.status = status
        self.message = message
        """The message in the body of the HTTP error."""
        self.retry_after: float | None = None
        self.is_rate_limit = False
        self.is_final = False

    def with_detail(self, detail: str) -> "RequestFailed":
        return RequestFailed(self.cause + detail, self.status, self.message)


class JsonClient:
    """Posts JSON, from any number of threads.

    A lost connection, a timeout and 5xx are retried `retries` times. A rate limit uses up no retries: it
    is waited out until the server has accepted no request for `RATE_LIMIT_SECONDS`. The threads share that
    clock, so once it has run out, the requests that are queued do not each wait as long again.
    """

    def __init__(self, key_secret: str | None, retries: int) -> None:
        self._opener = opener()
        self._retries = retries
        self._key_secret = key_secret
        self._key = os.environ.get(key_secret or "", "").strip()
        self._headers = {"Content-Type": "application/json"}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        self._limited_since: float | None = None
        self._reported_limit = False
        self._jitter = random.Random()  # not the module's generator, which a user's code may have seeded
        self.closed = threading.Event()

    def post(self, url: str, body: object, seconds: float, read: Callable[[bytes], T]) -> T:
        """Post `body`, and return what `read` makes of the response. `read` may raise NoAnswer to retry.

        `seconds` bounds each request, and not the waits between requests.
        """
        request = urllib.request.Request(url, json.dumps(body).encode(), self._headers)
        failures = rate_limits = 0
        while True:
            try:
                return read(self._send(request, seconds))
            except RequestFailed as error:
                if error.is_rate_limit:
                    wait = self._rate_limit_wait(error, rate_limits)
                    rate_limits += 1
                elif error.is_final or failures == self._retries:
                    raise error.with_detail(f", {failures + 1} times" if failures else "") from None
                else:
                    wait = max(_backoff(failures), min(error.retry_after or 0, _MAX_BACKOFF_SECONDS))
                    failures += 1
                with liveness.bounded_wait():
                    if self.closed.wait(wait):
                        raise

    def _send(self, request: urllib.request.Request, seconds: float) -> bytes:
        try:
            with self._opener.open(request, timeout=seconds) as response:
                body: bytes = response.read(_MAX_BYTES)
        except urllib.error.HTTPError as error:
            with contextlib.closing(error):
                raise self._http_failure(error) from None
        except (OSError, HTTPException, ValueError) as error:
            raise RequestFailed(f"gave no answer ({describe(error)})") from None
        self._limited_since = None
        return body

    def _http_failure(self, error: urllib.error.HTTPError) -> RequestFailed:
        body = b""
        with contextlib.suppress(OSError, HTTPException):
            body = error.read(_MAX_ERROR_BYTES)
        failure = RequestFailed(f"answered {error.code} {error.reason}", error.code, self.message_in(body))
        failure.retry_after = _retry_after(error.headers)
        if error.code == 429:
            failure.is_final = b"insufficient_quota" in body  # OpenAI's code for an account with no credit
            failure.is_rate_limit = not failure.is_final
        else:
            failure.is_final = error.code < 500 and error.code != 408
            failure.is_rate_limit = error.code == 503 and failure.retry_after is not None
        return failure

    def message_in(self, body: bytes) -> str:
        """Return the error message in a response body, on one short line and with the key redacted."""
        text = body[:_MAX_ERROR_BYTES].decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            content = json.loads(text)
            for name in ("error", "detail", "message"):  # OpenAI's is error.message, and FastAPI's is detail
                if isinstance(content, dict) and content.get(name):
                    content = content[name]
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        if len(self._key) >= _MIN_KEY_LENGTH:
            text = text.replace(self._key, f"<{self._key_secret}>")
        return plain(truncate_at_word(encodable(" ".join(text.split())), _MAX_MESSAGE_LENGTH))

    def _rate_limit_wait(self, error: RequestFailed, rate_limits: int) -> float:
        """Return the seconds to wait. Raises NoAnswer if the limit would then have lasted too long."""
        now = time.monotonic()
        since = self._limited_since  # read once, since another thread may reset it
        if since is None:
            since = self._limited_since = now
        remaining = since + RATE_LIMIT_SECONDS - now
        asked = error.retry_after or 0
        if remaining <= 0:
            raise error.with_detail(f" for {duration(RATE_LIMIT_SECONDS)}") from None
        if asked > remaining:
            raise error.with_detail(f", and asked for a wait of {duration(asked)}") from None
        # With jitter, the threads that were refused together do not all come back together.
        wait = min(remaining, max(asked, _backoff(rate_limits) * self._jitter.uniform(0.5, 1)))
        if wait >= _SILENT_WAIT_SECONDS and not self._reported_limit:
            self._reported_limit = True
            print(f"Waiting for a rate limit to pass. The server {error}", file=sys.stderr, flush=True)
        return wait


def _backoff(tries: int) -> float:
    return min(0.5 * 2.0 ** min(tries, 20), _MAX_BACKOFF_SECONDS)


def _retry_after(headers: Message) -> float | None:
    """Return `Retry-After` in seconds. The header holds a number of seconds, or a date."""
    text = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(text)) if math.isfinite(float(text)) else None
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(text):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return None
