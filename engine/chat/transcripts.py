"""Derives from the chat template the text of a prompt, and of a turn as the model has to generate it."""

import re
from typing import Protocol

from rlctl.engine.chat.messages import (
    PREFILL,
    REASONING_KEYS,
    SENTINEL,
    Message,
    NotRenderedError,
    Tools,
    with_prefills_joined,
)
from rlctl.engine.common.trajectory import Messages
from rlctl.text.thinking import CLOSE, OPEN, STYLES, with_tags

_TRAILING_THINK_TAGS = re.compile(r"<think>\s*(</think>\s*)?\Z|</think>\s*\Z")
_EMPTY_BLOCK = re.compile(r"\s*(<think>\s*)?</think>\s*")
REASONING_PROBE = {"role": "assistant", "content": "Yes."} | dict.fromkeys(REASONING_KEYS, SENTINEL)


class Template(Protocol):
    templated: bool

    def text(self, messages: Messages, tools: Tools, *, generation_prompt: bool) -> str: ...


def prompt_text(template: Template, messages: Messages, tools: Tools) -> str:
    """Render a prompt, which ends with the generation prompt, or inside the model's turn after a prefill."""
    *earlier, last = with_prefills_joined(messages)
    if not last.get(PREFILL):
        return template.text([*earlier, last], tools, generation_prompt=True)
    prompt = template.text(earlier, tools, generation_prompt=True)
    content = last["content"]
    if content.rfind(OPEN) > content.rfind(CLOSE):
        if prompt.rstrip().endswith(OPEN):
            content = content.replace(OPEN, "", 1).lstrip()
        return prompt + str(content)
    turn = turn_text(template, [*earlier, last | {"content": content + SENTINEL, PREFILL: False}], tools)
    return prompt + turn.rpartition(SENTINEL)[0]


def turn_text(template: Template, messages: Messages, tools: Tools) -> str:
    """Render the last message as it follows `prompt_text` of the others. The stop token may be missing."""
    if messages[-2].get(PREFILL):
        return _continuation(template, messages, tools)
    *earlier, last = with_prefills_joined(messages)
    prompt = template.text(earlier, tools, generation_prompt=True)
    full = template.text([*earlier, last], tools, generation_prompt=False)
    block, answer = _split_thinking(last)
    reasoning = block.strip().removeprefix(OPEN).removesuffix(CLOSE).strip()
    is_open = prompt.rstrip().endswith(OPEN)
    if template.templated and full.startswith(prompt):
        rendered = full[len(prompt) :]
        closes = CLOSE in rendered and not rendered.lstrip().startswith(OPEN)
        is_closed_twice = prompt.rstrip().endswith(CLOSE) and rendered.lstrip().startswith(OPEN)
        if _has_reasoning(rendered, last, reasoning) and (closes or not is_open) and not is_closed_twice:
            return rendered
    if reasoning and not is_open and _closes_thinking(template, earlier, tools, prompt):
        raise NotRenderedError(
            "it has reasoning, and the chat template's prompt leaves no place for any",
            "Turn thinking on in data.template_kwargs, as with enable_thinking, or remove the reasoning.",
        )
    if is_open:
        block = block.lstrip().removeprefix(OPEN).lstrip() if reasoning else f"\n{CLOSE}\n\n"
    elif not reasoning and template.templated:
        block = ""
    return block + _answer_text(template, [*earlier, answer], tools, prompt)


def _has_reasoning(rendered: str, message: Message, reasoning: str) -> bool:
    """Whether the reasoning was rendered. It may also occur in the answer, as a bare number does."""
    answer = (message["content"] or "").rpartition(CLOSE)[2]
    return not reasoning or rendered.count(reasoning) > answer.count(reasoning)


def _closes_thinking(template: Template, earlier: Messages, tools: Tools, prompt: str) -> bool:
    """Whether the prompt ends with an empty think block, in tags or in the model's own marks."""
    if with_tags(prompt[-200:], STYLES).rstrip().endswith(CLOSE):
        return True
    full = template.text([*earlier, REASONING_PROBE], tools, generation_prompt=False)
    return SENTINEL in full and not full.startswith(prompt)


def _split_thinking(message: Message) -> tuple[str, Message]:
    """Return the message's think block, from its content or its reasoning, and the message without it."""
    answer = {name: value for name, value in message.items() if name not in REASONING_KEYS}
    inline, closing, rest = (message["content"] or "").rpartition(CLOSE)
    if reasoning := message.get(REASONING_KEYS[0]):
        return f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n", answer
    if not closing:
        return "", answer
    gap = rest[: len(rest) - len(rest.lstrip())]
    return inline + closing + gap, answer | {"content": rest.lstrip()}


def _answer_text(template: Template, messages: Messages, tools: Tools, prompt: str) -> str:
    """Render the last message, which has no thinking, without the header that the prompt already has."""
    last = messages[-1]
    if not template.templated:
        return str(last["content"])
    full = template.text(messages, tools, generation_prompt=False)
    header = _TRAILING_THINK_TAGS.sub("", prompt)
    if not full.startswith(header):
        # The prompt ends with marks that a finished turn lacks, or the template rewrites earlier messages.
        probe = [*messages[:-1], {"role": "assistant", "content": SENTINEL}]
        header = template.text(probe, tools, generation_prompt=False).partition(SENTINEL)[0]
        if not full.startswith(header) or not prompt.startswith(header.rstrip()):
            if last.get("tool_calls"):
                raise ValueError("a turn with tool calls does not go on from its own prompt")
            return _gap_after(prompt, header) + str(last["content"])
    text = full[len(header) :]
    empty = _EMPTY_BLOCK.match(text)
    return text[empty.end() :] if empty else text


def _gap_after(prompt: str, header: str) -> str:
    """Return the white space that a finished turn has between the prompt's last word and its content."""
    words = header.split()
    return header[len(header.rstrip()) :] if words and prompt.endswith(words[-1]) else ""


def _continuation(template: Template, messages: Messages, tools: Tools) -> str:
    """Render the last message as the continuation of the prefill before it."""
    last = messages[-1]
    joined = with_prefills_joined(messages)
    prompt = prompt_text(template, messages[:-1], tools)
    full = template.text(joined[:-1], tools, generation_prompt=True) + turn_text(template, joined, tools)
    if full.startswith(prompt):
        return full[len(prompt) :]
    closes_nothing = CLOSE in last["content"] and prompt.rfind(OPEN) <= prompt.rfind(CLOSE)
    if closes_nothing or last.get("tool_calls") or last.get(REASONING_KEYS[0]):
        raise NotRenderedError(
            "under the chat template, its completion does not continue the assistant's message in its prompt",
            f"Begin that message with {OPEN} if it is thinking, or move it into the completion.",
        )
    return str(last["content"])
