"""The text of an assistant's turn as the model has to write it, found by rendering with the chat template."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

from rlctl.engine.chat.messages import PREFILL, REASONING_KEYS, Message, Unprinted, with_prefills_joined
from rlctl.engine.common.trajectory import Messages
from rlctl.text.thinking import CLOSE, OPEN, STYLES, with_tags

_MARK = "rlctl-mark"
_PROMPTS_BLOCK = re.compile(r"<think>\s*(</think>\s*)?\Z|</think>\s*\Z")
_EMPTY_BLOCK = re.compile(r"\s*(<think>\s*)?</think>\s*")
_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_REASONED = {"role": "assistant", "content": "Yes."} | dict.fromkeys(REASONING_KEYS, _MARK)
_MOST_SHAPES = 4096
_Tools = list[Any] | None


class Template(Protocol):
    templated: bool

    def text(self, messages: Messages, tools: _Tools, *, waiting: bool) -> str: ...


def prompt_text(template: Template, messages: Messages, tools: _Tools) -> str:
    """The text that waits for the model's turn, or that ends inside the turn after a prefill."""
    *earlier, last = messages = with_prefills_joined(messages)
    if not last.get(PREFILL):
        return template.text(messages, tools, waiting=True)
    before, content = template.text(earlier, tools, waiting=True), last["content"]
    if content.rfind(OPEN) > content.rfind(CLOSE):
        if before.rstrip().endswith(OPEN):
            content = content.replace(OPEN, "", 1).lstrip()
        return before + str(content)
    turn = turn_text(template, [*earlier, last | {"content": content + _MARK, PREFILL: False}], tools)
    return before + turn.rpartition(_MARK)[0]


def turn_text(template: Template, messages: Messages, tools: _Tools) -> str:
    """The last message, as it follows `prompt_text` of the others. The turn's end may be missing."""
    if messages[-2].get(PREFILL):
        return _continuation(template, messages, tools)
    *earlier, last = with_prefills_joined(messages)
    before = template.text(earlier, tools, waiting=True)
    whole = template.text([*earlier, last], tools, waiting=False)
    block, answer = _split_thinking(last)
    reasoning = block.strip().removeprefix(OPEN).removesuffix(CLOSE).strip()
    is_open = before.rstrip().endswith(OPEN)
    if template.templated and whole.startswith(before):
        printed = whole[len(before) :]
        closes = CLOSE in printed and not printed.lstrip().startswith(OPEN)
        is_closed_twice = before.rstrip().endswith(CLOSE) and printed.lstrip().startswith(OPEN)
        if _prints(printed, last, reasoning) and (closes or not is_open) and not is_closed_twice:
            return printed
    if reasoning and not is_open and _closes_thinking(template, earlier, tools, before):
        raise Unprinted(
            "it has reasoning, and the chat template's prompt leaves no place for any",
            "Turn thinking on in data.template_kwargs, as with enable_thinking, or remove the reasoning.",
        )
    if is_open:
        block = block.lstrip().removeprefix(OPEN).lstrip() if reasoning else f"\n{CLOSE}\n\n"
    elif not reasoning and template.templated:
        block = ""
    return block + _answer_text(template, [*earlier, answer], tools, before)


def _prints(printed: str, message: Message, reasoning: str) -> bool:
    """The reasoning may be a part of the answer too, as a bare number is."""
    answer = (message["content"] or "").rpartition(CLOSE)[2]
    return not reasoning or printed.count(reasoning) > answer.count(reasoning)


def _closes_thinking(template: Template, earlier: Messages, tools: _Tools, before: str) -> bool:
    """Whether the prompt ends with an empty think block, in tags or in the model's own marks."""
    if with_tags(before[-200:], STYLES).rstrip().endswith(CLOSE):
        return True
    whole = template.text([*earlier, _REASONED], tools, waiting=False)
    return _MARK in whole and not whole.startswith(before)


def _split_thinking(message: Message) -> tuple[str, Message]:
    """The message's think block, from its content or its reasoning, and the message without the block."""
    answer = {name: value for name, value in message.items() if name not in REASONING_KEYS}
    inline, closing, rest = (message["content"] or "").rpartition(CLOSE)
    if reasoning := message.get(REASONING_KEYS[0]):
        return f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n", answer
    if not closing:
        return "", answer
    gap = rest[: len(rest) - len(rest.lstrip())]
    return inline + closing + gap, answer | {"content": rest.lstrip()}


def _answer_text(template: Template, messages: Messages, tools: _Tools, before: str) -> str:
    """The last message, which has no thinking, without the header that the prompt `before` has given it."""
    last = messages[-1]
    if not template.templated:
        return str(last["content"])
    whole, header = template.text(messages, tools, waiting=False), _PROMPTS_BLOCK.sub("", before)
    if not whole.startswith(header):
        # The prompt ends with marks that a finished turn lacks, or the template rewrites earlier messages.
        plain = template.text([*messages[:-1], {"role": "assistant", "content": _MARK}], tools, waiting=False)
        header = plain.partition(_MARK)[0]
        if not whole.startswith(header) or not before.startswith(header.rstrip()):
            if last.get("tool_calls"):
                raise ValueError("a turn with tool calls does not go on from its own prompt")
            return str(last["content"])
    text = whole[len(header) :]
    empty = _EMPTY_BLOCK.match(text)
    return text[empty.end() :] if empty else text


def _continuation(template: Template, messages: Messages, tools: _Tools) -> str:
    last, joined = messages[-1], with_prefills_joined(messages)
    prompt = prompt_text(template, messages[:-1], tools)
    whole = template.text(joined[:-1], tools, waiting=True) + turn_text(template, joined, tools)
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    closes_nothing = CLOSE in last["content"] and prompt.rfind(OPEN) <= prompt.rfind(CLOSE)
    if closes_nothing or last.get("tool_calls") or last.get(REASONING_KEYS[0]):
        raise Unprinted(
            "under the chat template, its completion does not continue the assistant's message in its prompt",
            f"Begin that message with {OPEN} if it is thinking, or move it into the completion.",
        )
    return str(last["content"])


class Fitter:
    """Spells calls and reasoning as the template takes them, and refuses what the template leaves out."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._printed_shapes: set[object] = set()

    def spelt(self, messages: Messages) -> Messages:
        spelt: Messages = []
        for message in messages:
            is_whole_turn = not message.get(PREFILL) and not (spelt and spelt[-1].get(PREFILL))
            inline = message["role"] == "assistant" and is_whole_turn and _BLOCK.match(message["content"])
            if inline and REASONING_KEYS[0] not in message and self._prints_reasoning:
                reasoning = dict.fromkeys(REASONING_KEYS, inline[1].strip()) if inline[1].strip() else {}
                message = message | reasoning | {"content": message["content"][inline.end() :]}
            spelt.append(self._spelling(message) if "tool_calls" in message else message)
        return spelt

    def _probe(self, message: Message) -> str:
        try:
            return self._template.text([{"role": "user", "content": "Go."}, message], None, waiting=False)
        except Exception:  # a template can raise anything
            return ""

    @cached_property
    def _prints_reasoning(self) -> bool:
        """Such a template may print a think block that is in the content as a part of the answer."""
        return _MARK in self._probe(_REASONED)

    @cached_property
    def _spelling(self) -> Callable[[Message], Message]:
        """Most templates take arguments as an object. Some need JSON text, or a content of None."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"key": _MARK}}}
        probe = {"role": "assistant", "content": "", "tool_calls": [call]}
        spellings = [_speller(as_text, empty) for as_text in (False, True) for empty in ("", None)]
        for spelling in spellings:
            text = self._probe(spelling(probe))
            if _MARK in text and "{'key'" not in text:
                return spelling
        return spellings[0]

    def require_printed(self, messages: Messages, tools: _Tools, *, is_prompt: bool) -> None:
        """Render the conversation with a mark for each text and call. Each shape of row is tried once.

        Of a finished conversation only the last turn is needed, since the rest is taken from its prompt.
        """
        messages = with_prefills_joined(messages)
        shapes = ((turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ()))) for turn in messages)
        shape = hash((is_prompt, bool(tools), *shapes))
        if shape in self._printed_shapes:
            return
        marked: Messages = []
        wanted: dict[str, str] = {}
        for number, message in enumerate(messages, 1):
            copy = {name: value for name, value in message.items() if name not in REASONING_KEYS}
            if not is_prompt:
                wanted.clear()
            if message["content"]:
                copy["content"] = f"{_MARK}-{number}."
                if not (is_prompt and "tool_calls" in message):  # a template may take that for old thinking
                    wanted[copy["content"]] = f"the text of message {number} ({message['role']!r:.40})"
            if "tool_calls" in message:
                copy["tool_calls"] = []
                for index, call in enumerate(message["tool_calls"]):
                    mark = f"{_MARK}-{number}-{index}."
                    copy["tool_calls"].append(
                        call | {"function": call["function"] | {"arguments": {"key": mark}}}
                    )
                    wanted[mark] = f"the call of {call['function']['name']!r:.60} in message {number}"
            marked.append(copy)
        waiting = is_prompt and not messages[-1].get(PREFILL)
        text = self._template.text(self.spelt(marked), tools, waiting=waiting)
        for mark, description in wanted.items():
            if mark not in text:
                raise Unprinted(
                    f"the chat template does not print {description}",
                    "Give a template that does in data.chat_template, or change the row.",
                )
        if len(self._printed_shapes) < _MOST_SHAPES:
            self._printed_shapes.add(shape)


def _speller(as_text: bool, empty: str | None) -> Callable[[Message], Message]:
    def spell(message: Message) -> Message:
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if as_text:
                arguments = json.dumps(arguments, ensure_ascii=False, default=str)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"content": message["content"] or empty, "tool_calls": calls}

    return spell
