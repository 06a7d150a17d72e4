"""Does once, in an agent's host, the work that each of its forks would do before its first call."""

import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

_GREETING: Any = {"role": "user", "content": "Hello"}
_TOOL = {"name": "tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_SPARE_CONTEXTS = 2  # LangChain makes a sync and an async client
_DEFAULT_TLS = {"verify": True, "cert": None, "trust_env": True}


def warm_up_openai() -> None:
    """The client imports its resources and transports, and builds its response types, at their first use.

    An agent may have any version of the client, so a failure here only makes its episodes start more slowly.
    """
    with contextlib.suppress(Exception):
        import asyncio

        import openai

        async def call_asynchronously() -> None:
            async with openai.AsyncOpenAI(max_retries=0) as client:
                await client.chat.completions.create(model=os.environ["OPENAI_MODEL"], messages=[_GREETING])

        asyncio.run(call_asynchronously())
        with openai.OpenAI(max_retries=0) as client:
            _use_chat_completions(client, os.environ["OPENAI_MODEL"])
            _use_responses(client, os.environ["OPENAI_MODEL"])


def _use_chat_completions(client: Any, model: str) -> None:
    create = partial(
        client.chat.completions.create, model=model, tools=[{"type": "function", "function": _TOOL}]
    )
    message = create(messages=[_GREETING], tool_choice="required").choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done"}
    list(create(messages=[_GREETING, message.model_dump(exclude_none=True), result], stream=True))


def _use_responses(client: Any, model: str) -> None:
    create = partial(client.responses.create, model=model, tools=[{"type": "function", **_TOOL}])
    (call,) = create(input=[_GREETING], tool_choice="required").output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    create(input=[_GREETING, call.model_dump(exclude_none=True), result]).model_dump()


def prepare_tls_contexts() -> None:
    """Give httpx TLS contexts that are ready, for its first clients with the default settings.

    A client reads the system's certificates when it is made, even for an `http` URL. That takes 50 ms, which
    is five times the rest of a fork's time to its first response.
    """
    for library in ("httpx", "httpx2"):
        transports: Any = sys.modules.get(f"{library}._transports.default")
        with contextlib.suppress(Exception):
            transports.create_ssl_context = _with_spares(transports.create_ssl_context)


def _with_spares(create: Callable[..., Any]) -> Callable[..., Any]:
    spares = [create(**_DEFAULT_TLS) for _ in range(_SPARE_CONTEXTS)]
    certificates = _certificate_variables()

    def take_or_create(*arguments: Any, **keywords: Any) -> Any:
        if spares and not arguments and keywords == _DEFAULT_TLS and _certificate_variables() == certificates:
            return spares.pop()
        return create(*arguments, **keywords)

    return take_or_create


def _certificate_variables() -> list[str | None]:
    return [os.environ.get(name) for name in ("SSL_CERT_FILE", "SSL_CERT_DIR")]
