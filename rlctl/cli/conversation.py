"""The conversation of `rlctl chat`: it streams the model's turns to the terminal, and runs their tool calls.

The model's answers go to stdout. Its reasoning, calls and their results go to stderr, dimmed.
"""

import json
import os
import sys
import time
from typing import Any, TextIO

import openai

from rlctl.cli.output import echo_err
from rlctl.client.serving import ServingRun
from rlctl.client.tool_process import ToolProcess
from rlctl.errors import RlctlError
from rlctl.text.display import encodable, plain

Message = dict[str, Any]
_TRIES = 5
_RETRY_SECONDS = 3.0
_TOO_LONG = "Use /clear to start again, or a larger --context-tokens."


class MessageRefused(RlctlError):
    """A message got no answer. The conversation is as it was before that message."""


class _Screen:
    """Prints text in pieces, and begins a line whenever the kind of text changes."""

    def __init__(self) -> None:
        self._open_line: TextIO | None = None

    def answer(self, text: str) -> None:
        self._write(sys.stdout, plain(text))

    def aside(self, text: str) -> None:
        is_styled = text and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        self._write(sys.stderr, f"\x1b[2m{plain(text)}\x1b[0m" if is_styled else plain(text))

    def _write(self, stream: TextIO, text: str) -> None:
        if text:
            if stream is not self._open_line:
                self.end_line()
            self._open_line = stream
            print(text, end="", file=stream, flush=True)

    def end_line(self) -> None:
        if self._open_line:
            print(file=self._open_line, flush=True)
        self._open_line = None


class Conversation:
    def __init__(
        self, run: ServingRun, tools: ToolProcess | None, temperature: float | None, max_tokens: int | None
    ) -> None:
        """The endpoint adds the run's system message, so the messages here have none."""
        self._run, self._tools = run, tools
        self._limits = run.plan.recipe.episode
        options = {"temperature": temperature, "max_tokens": max_tokens, "tools": tools and tools.schemas}
        self._options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        # A proxy that the environment names would get the key and the conversation.
        direct = openai.DefaultHttpxClient(trust_env=False)
        self._client = openai.OpenAI(
            base_url=run.base_url, api_key=run.api_key, http_client=direct, timeout=None, max_retries=0
        )
        self._screen = _Screen()
        self._messages: list[Message] = []

    def close(self) -> None:
        self._client.close()

    def clear(self) -> None:
        self._messages = []
        if self._tools:
            self._tools.clear()

    def say(self, text: str) -> None:
        """Show the model's answer to a message. A message that is refused or interrupted is forgotten."""
        messages: list[Message] = [*self._messages, {"role": "user", "content": encodable(text)}]
        for turn in range(1, self._limits.max_turns + 1):
            reply = self._reply(messages)
            if turn == self._limits.max_turns and reply.pop("tool_calls", None):
                echo_err(f"note: the calls of turn {turn} were not run, since episode.max_turns is {turn}")
            messages.append(reply)
            if "tool_calls" not in reply:
                break
            for index, call in enumerate(reply["tool_calls"]):
                result = self._run_call(call["function"]["name"], call["function"]["arguments"], index)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        self._messages = messages

    def _reply(self, messages: list[Message]) -> Message:
        """Get one turn of the model. If its run was preempted or restarted, wait for it and ask again."""
        for _ in range(_TRIES):
            try:
                return self._stream(messages)
            except openai.APIError as error:
                cause = error.body.get("message", "") if isinstance(error.body, dict) else error.message
                if error.code == "context_length_exceeded":
                    raise MessageRefused("the conversation is too long", cause, _TOO_LONG) from None
                if isinstance(error, openai.APIStatusError) and error.status_code != 503:
                    raise MessageRefused(self._run.model, cause) from None
            finally:
                self._screen.end_line()
            echo_err("The model has stopped. Waiting for it to answer again.")
            time.sleep(_RETRY_SECONDS)  # the daemon takes a moment to see that the attempt has ended
            self._run.wait_until_ready(echo_err)
        raise MessageRefused(self._run.model, cause, f"See `rlctl logs {self._run.id}`.")

    def _stream(self, messages: Any) -> Message:
        reply: Message = {"role": "assistant", "content": ""}
        finish = None
        create = self._client.chat.completions.create
        with create(model=self._run.model, messages=messages, stream=True, **self._options) as chunks:
            for choice in (choice for chunk in chunks for choice in chunk.choices):
                if reasoning := getattr(choice.delta, "reasoning_content", None):
                    reply["reasoning_content"] = reply.get("reasoning_content", "") + reasoning
                    self._screen.aside(reasoning)
                reply["content"] += choice.delta.content or ""
                self._screen.answer(choice.delta.content or "")
                for call in choice.delta.tool_calls or ():  # the endpoint sends each call whole
                    reply.setdefault("tool_calls", []).append(call.model_dump(exclude={"index"}))
                finish = choice.finish_reason or finish
        self._screen.end_line()
        if not reply["content"] and "tool_calls" not in reply:
            print(flush=True)  # a script sees an empty answer as an empty line
        if finish == "length":
            limit = "--max-tokens or the context" if "max_tokens" in self._options else "the context"
            echo_err(f"note: the answer was cut off by {limit} of {self._run.plan.longest_sequence:,} tokens")
        return reply

    def _run_call(self, name: str, arguments_text: str, index: int) -> str:
        self._show(f"call: {name} {arguments_text}")
        try:
            arguments = json.loads(arguments_text)
        except ValueError:
            arguments = None
        if index >= self._limits.max_calls_per_turn:
            result = f"Error: only the first {self._limits.max_calls_per_turn} calls of a turn are run."
        elif not isinstance(arguments, dict):
            result = "Error: the call is malformed: its arguments are not a JSON object."
        else:
            assert self._tools  # the endpoint parses calls only in a request with tools
            result = self._tools.call(name, arguments)
        self._show(f"result: {result}")
        return result

    def _show(self, text: str) -> None:
        self._screen.aside(text)
        self._screen.end_line()
