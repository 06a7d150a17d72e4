"""Adapts a dataset's messages to a chat template, and checks that the template renders all of them."""

import re
from functools import cached_property

from rlctl.engine.chat.messages import (
    CALL_STYLES,
    PREFILL,
    REASONING_KEYS,
    SENTINEL,
    CallStyle,
    Message,
    NotRenderedError,
    Tools,
    with_arguments,
    with_prefills_joined,
)
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.chat.transcripts import REASONING_PROBE
from rlctl.engine.common.trajectory import Messages

_THINK_BLOCK = re.compile(r"(?:\s*<think>|(?!.*<think>))(.*?)</think>\s*", re.DOTALL)
"""The opening tag is missing if the prompt had it, as in completions saved from DeepSeek-R1."""
_MAX_SHAPES = 4096


class MessageAdapter:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._checked_shapes: set[int] = set()

    def adapt(self, messages: Messages) -> Messages:
        """Put tool calls and inline reasoning into the form that the template takes."""
        adapted: Messages = []
        for message in messages:
            is_whole_turn = not message.get(PREFILL) and not (adapted and adapted[-1].get(PREFILL))
            inline = (
                message["role"] == "assistant" and is_whole_turn and _THINK_BLOCK.match(message["content"])
            )
            if inline and REASONING_KEYS[0] not in message and self._renders_reasoning:
                reasoning = dict.fromkeys(REASONING_KEYS, inline[1].strip()) if inline[1].strip() else {}
                message = message | reasoning | {"content": message["content"][inline.end() :]}
            adapted.append(self._call_style.apply(message) if "tool_calls" in message else message)
        return adapted

    def require_rendered(self, messages: Messages, tools: Tools, *, is_prompt: bool) -> None:
        """Render a sentinel for each text and call, and refuse the row if a sentinel is missing.

        Each shape of conversation is checked once. In a finished conversation only the last turn counts,
        since the rest is taken from its prompt.
        """
        messages = with_prefills_joined(messages)
        turns = ((turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ()))) for turn in messages)
        shape = hash((is_prompt, bool(tools), *turns))
        if shape in self._checked_shapes:
            return
        probes: Messages = []
        expected: dict[str, str] = {}
        for number, message in enumerate(messages, 1):
            probe = {name: value for name, value in message.items() if name not in REASONING_KEYS}
            if not is_prompt:
                expected.clear()
            if message["content"]:
                probe["content"] = f"{SENTINEL}-{number}."
                if not (is_prompt and "tool_calls" in message):  # a template may take that for old thinking
                    expected[probe["content"]] = f"the text of message {number} ({message['role']!r:.40})"
            if "tool_calls" in message:
                probe["tool_calls"] = []
                for index, call in enumerate(message["tool_calls"]):
                    sentinel = f"{SENTINEL}-{number}-{index}."
                    probe["tool_calls"].append(with_arguments(call, {"key": sentinel}))
                    expected[sentinel] = f"the call of {call['function']['name']!r:.60} in message {number}"
            probes.append(probe)
        generation_prompt = is_prompt and not messages[-1].get(PREFILL)
        text = self._renderer.text(self.adapt(probes), tools, generation_prompt=generation_prompt)
        for sentinel, description in expected.items():
            if sentinel not in text:
                fix = "Give a template that does in data.chat_template, or change the row."
                raise NotRenderedError(f"the chat template does not print {description}", fix)
        if len(self._checked_shapes) < _MAX_SHAPES:
            self._checked_shapes.add(shape)

    def _probe(self, message: Message) -> str:
        return self._renderer.try_apply([{"role": "user", "content": "Go."}, message], None, False)

    @cached_property
    def _renders_reasoning(self) -> bool:
        """Whether the template reads a reasoning field. If so, it may take inline thinking for the answer."""
        return SENTINEL in self._probe(REASONING_PROBE)

    @cached_property
    def _call_style(self) -> CallStyle:
        """The first style in which the template renders a call's arguments, and not as a Python dict."""
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": "probe", "arguments": {"key": SENTINEL}},
        }
        for style in CALL_STYLES:
            text = self._probe(style.apply({"role": "assistant", "content": "", "tool_calls": [call]}))
            if SENTINEL in text and "{'key'" not in text:
                return style
        return CALL_STYLES[0]
