"""Requests to addresses that the user named, and to no others."""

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
from rlctl.text.display import duration, encodable, plain, whole_words

T = TypeVar("T")
RATE_LIMIT_SECONDS = 600.0
"""How long a server may refuse every request for its rate limit. Most limits are counted by the minute."""
_MOST_BYTES = 2**28
_MOST_ERROR_BYTES = 2**16
_LONGEST_MESSAGE = 500
_SHORTEST_KEY = 4  # a shorter one is a placeholder, and would match inside words
_LONGEST_BACKOFF = 60.0
_SILENT_WAIT = 5.0


class _StayPut(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def opener() -> urllib.request.OpenerDirector:
    """A redirect is a failure, since the body and any key would go along."""
    return urllib.request.build_opener(_StayPut)


class NoAnswer(Exception):
    """What a server did instead of answering, to follow its name."""

    def __init__(self, cause: str, status: int | None = None, message: str = "") -> None:
        super().__init__(f"{cause}: {message}" if message else cause)
        self.cause, self.status, self.message = cause, status, message
        """`status` is HTTP's, and `message` is what the server said in the body of that error."""
        self.retry_after: float | None = None
        self.is_rate_limit = False
        self.is_final = False

    def add(self, detail: str) -> "NoAnswer":
        return NoAnswer(self.cause + detail, self.status, self.message)


class Poster:
    """Posts JSON, from any number of threads.

    A lost connection, a timeout and 5xx are tried again `retries` times. A rate limit uses up no retries: it
    is waited out until the server has accepted no request for `RATE_LIMIT_SECONDS`. The threads share that
    clock, so once it has run out, the requests that are queued do not each wait as long again.
    """

    def __init__(self, key_secret: str | None, retries: int) -> None:
        self._opener, self._retries, self._key_secret = opener(), retries, key_secret
        self._key = os.environ.get(key_secret or "", "").strip()
        self._headers = {"Content-Type": "application/json"}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        self._limited_since: float | None = None
        self._reported_limit = False
        self._jitter = random.Random()  # not the module's generator, which a user's code may have seeded
        self.closed = threading.Event()

    def post(self, url: str, body: object, seconds: float, read: Callable[[bytes], T]) -> T:
        """`seconds` bounds each request, and not the waits between them. `read` may raise NoAnswer too."""
        request = urllib.request.Request(url, json.dumps(body).encode(), self._headers)
        failures = refusals = 0
        while True:
            try:
                return read(self._send(request, seconds))
            except NoAnswer as error:
                if error.is_rate_limit:
                    wait = self._rate_limit_wait(error, refusals)
                    refusals += 1
                elif error.is_final or failures == self._retries:
                    raise error.add(f", {failures + 1} times" if failures else "") from None
                else:
                    wait = max(_backoff(failures), min(error.retry_after or 0, _LONGEST_BACKOFF))
                    failures += 1
                with liveness.bounded_wait():
                    if self.closed.wait(wait):
                        raise

    def _send(self, request: urllib.request.Request, seconds: float) -> bytes:
        try:
            with self._opener.open(request, timeout=seconds) as response:
                answer: bytes = response.read(_MOST_BYTES)
        except urllib.error.HTTPError as error:
            with contextlib.closing(error):
                raise self._refusal(error) from None
        except (OSError, HTTPException, ValueError) as error:
            raise NoAnswer(f"gave no answer ({describe(error)})") from None
        self._limited_since = None
        return answer

    def _refusal(self, error: urllib.error.HTTPError) -> NoAnswer:
        body = b""
        with contextlib.suppress(OSError, HTTPException):
            body = error.read(_MOST_ERROR_BYTES)
        refusal = NoAnswer(f"answered {error.code} {error.reason}", error.code, self.message_in(body))
        refusal.retry_after = _retry_after(error.headers)
        if error.code == 429:
            refusal.is_final = b"insufficient_quota" in body  # OpenAI's code for an account with no credit
            refusal.is_rate_limit = not refusal.is_final
        else:
            refusal.is_final = error.code < 500 and error.code != 408
            refusal.is_rate_limit = error.code == 503 and refusal.retry_after is not None
        return refusal

    def message_in(self, body: bytes) -> str:
        """The message in a body, on one short line and without the key."""
        text = body[:_MOST_ERROR_BYTES].decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(text)
            for name in ("error", "detail", "message"):  # OpenAI's is error.message, and FastAPI's is detail
                if isinstance(found, dict) and found.get(name):
                    found = found[name]
            text = found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)
        if len(self._key) >= _SHORTEST_KEY:
            text = text.replace(self._key, f"<{self._key_secret}>")
        return plain(whole_words(encodable(" ".join(text.split())), _LONGEST_MESSAGE))

    def _rate_limit_wait(self, error: NoAnswer, refusals: int) -> float:
        """The seconds to wait. Raises NoAnswer if the limit would then have lasted too long."""
        now, since = time.monotonic(), self._limited_since
        if since is None:
            since = self._limited_since = now
        left, asked = since + RATE_LIMIT_SECONDS - now, error.retry_after or 0
        if left <= 0:
            raise error.add(f" for {duration(RATE_LIMIT_SECONDS)}") from None
        if asked > left:
            raise error.add(f", and asked for a wait of {duration(asked)}") from None
        # With jitter, the threads that were refused together do not all come back together.
        wait = min(left, max(asked, _backoff(refusals) * self._jitter.uniform(0.5, 1)))
        if wait >= _SILENT_WAIT and not self._reported_limit:
            self._reported_limit = True
            print(f"Waiting for a rate limit to pass. The server {error}", file=sys.stderr, flush=True)
        return wait


def _backoff(tries: int) -> float:
    return min(0.5 * 2.0 ** min(tries, 20), _LONGEST_BACKOFF)


def _retry_after(headers: Message) -> float | None:
    """`Retry-After` in seconds. The header has a number of seconds, or a date."""
    text = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(text)) if math.isfinite(float(text)) else None
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(text):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return None
