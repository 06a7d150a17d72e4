"""Makes a few calls with the `openai` client in an agent's host, so that its forks need not import more."""

import contextlib
import os
from typing import Any


def warm_up_openai() -> None:
    """The client imports its resources and transports, and builds its response types, at their first use.

    An agent may have any version of the client, so a failure here only makes its episodes start more slowly.
    """
    with contextlib.suppress(Exception):
        import asyncio

        import openai

        model = os.environ["OPENAI_MODEL"]
        messages: Any = [{"role": "user", "content": "Hello"}]
        tools: Any = [{"type": "function", "function": {"name": "tool", "parameters": {"type": "object"}}}]

        async def call_asynchronously() -> None:
            async with openai.AsyncOpenAI(max_retries=0) as client:
                await client.chat.completions.create(model=model, messages=messages)

        with openai.OpenAI(max_retries=0) as client:
            client.chat.completions.create(
                model=model, messages=messages, tools=tools, tool_choice="required"
            )
            asyncio.run(call_asynchronously())
            list(client.chat.completions.create(model=model, messages=messages, stream=True))
            client.responses.create(model=model, input="Hello")
