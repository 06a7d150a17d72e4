"""A ChatBackend that plays a script, and the replies that the endpoint's tests share."""

import asyncio

from rlctl.engine.endpoint.types import ChatMessage, ChatResult, Choice, ToolCall

HELLO = [{"role": "user", "content": "Hello"}]
ADD = {
    "name": "add",
    "description": "Add two numbers.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
}
CALLS = (ToolCall("call_1", "add", '{"a": 1, "b": 2}'), ToolCall("call_2", "add", '{"a":3,"b":4}'))
CALLING = ChatMessage("assistant", "I will add.", "Two sums.", CALLS)
HANG = object()


def says(content, reasoning="", tool_calls=(), finish="stop", id="r1"):
    """Return a result of 3 tokens, after a prompt of 7."""
    return ChatResult(id, [Choice(ChatMessage("assistant", content, reasoning, tool_calls), finish, 3)], 7)


def calling():
    """Return the snapshots of a stream that ends with CALLING."""
    return [
        says("", "Two", finish=None),
        says("I will", "Two sums.", finish=None),
        says("I will add.", "Two sums.", CALLS, "tool_calls"),
    ]


class ScriptedBackend:
    """Each call plays the next entry of `script`: a list of snapshots, exceptions and HANG."""

    def __init__(self):
        self.script = []
        self.requests = []
        self.refusals = []
        self.hanging = asyncio.Event()
        self.closed = asyncio.Event()

    async def complete(self, request):
        self.requests.append(request)
        try:
            for step in self.script.pop(0) if self.script else [says("Hi")]:
                if step is HANG:
                    self.hanging.set()
                    await asyncio.Event().wait()
                elif isinstance(step, BaseException):
                    raise step
                elif request.stream or step.choices[0].finish:
                    yield step
        finally:
            self.closed.set()

    def note_refusal(self, error):
        self.refusals.append(error)
