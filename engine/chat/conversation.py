"""Tokenizes the conversations that an agent sends, whole or as the continuation of a sampled turn."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from os.path import commonprefix

from rlctl.engine.chat import transcripts
from rlctl.engine.chat.adapter import MessageAdapter
from rlctl.engine.chat.messages import SENTINEL, Tools
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.chat.tool_calls import Call
from rlctl.engine.common.trajectory import Messages
from rlctl.text import thinking

_QUESTION = {"role": "user", "content": "Go."}
_PARTIAL_NAME = re.compile(r"\w*\Z")
_PARTIAL_TOKEN = re.compile(r"( \{|<)\Z")
"""An ending that a tokenizer would join with what follows it."""


class ConversationRenderer:
    """The methods raise whatever the chat template raises."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._template = renderer.tool_template
        self._adapter = MessageAdapter(renderer)

    def prompt(self, messages: Messages, tools: Tools) -> list[int]:
        """Tokenize a whole conversation, up to the start of the model's turn."""
        messages = self._template.inline_tool_use(self._with_system_joined(messages))
        self._adapter.require_rendered(messages, None, is_prompt=True)
        text = self._renderer.text(
            self._adapter.adapt(messages), tools, generation_prompt=True, parses_calls=True
        )
        if not text:
            raise ValueError("it gave no tokens")
        return self._renderer.encode(text, opening=True)

    def _with_system_joined(self, messages: Messages) -> Messages:
        """Join the opening system messages if the template takes only one, as Qwen3.5's and gpt-oss's do."""
        texts = [entry["content"] for entry in takewhile(lambda entry: entry["role"] == "system", messages)]
        if len(texts) < 2 or self._takes_two_system_messages:
            return messages
        return [{"role": "system", "content": "\n\n".join(texts)}, *messages[len(texts) :]]

    @cached_property
    def _takes_two_system_messages(self) -> bool:
        probe = [{"role": "system", "content": text} for text in ("First.", SENTINEL)]
        return SENTINEL in self._renderer.try_apply([*probe, _QUESTION], None, True)

    def continuation(
        self, calls: Sequence[Call], messages: Messages, stop_token: int | None, turn: int
    ) -> list[int] | None:
        """Tokenize the messages that follow a sampled turn, which made `calls` and ended with `stop_token`.

        A turn that was cut off has no stop token, and gets the template's. Returns None for messages that
        can be rendered only with the whole conversation.
        """
        results = [result["content"] for result in takewhile(lambda entry: entry["role"] == "tool", messages)]
        later = messages[len(results) :]
        if not messages or len(results) != len(calls) or any(entry["role"] == "system" for entry in later):
            return None
        later = self._adapter.adapt(self._template.inline_tool_use(later))
        if calls:
            text = self._template.after_calls(calls, results, turn, later)
        else:
            text = self._template.after_turn(later)
        if not all(entry["content"].strip() in text for entry in later if entry["content"]):
            return None
        if calls:
            return self._renderer.encode_after_calls(text, stop_token)
        return self._renderer.encode_after_answer(text, stop_token)

    def call_opening(self, names: Sequence[str], open_block: str) -> list[int]:
        """Tokenize what every call of these tools begins with, so that a completion has to be a call.

        `open_block` is the prompt's. Gemma 4's template opens a think block only after a tool's result.
        """
        calls = [Call(name, arguments) for name in names for arguments in ({}, {"key": "value"})]
        turns = []
        for call in calls:
            messages = self._template.inline_tool_use(self._template.conversation_with(call))
            turns.append(transcripts.turn_text(self._renderer, messages, None))
        opening = commonprefix(turns)  # noqa: RUF071, since these are not paths
        for style in self._renderer.thinking_styles:
            if open_block.startswith(style.opening) and thinking.CLOSE not in style.rewrite(opening):
                closing = (mark for mark in style.marks if style.rewrite(mark) == thinking.CLOSE)
                opening = next(closing, "") + opening
        unfinished = _PARTIAL_NAME if len(names) > 1 else _PARTIAL_TOKEN
        return self._renderer.encode(unfinished.sub("", opening), opening=False)
