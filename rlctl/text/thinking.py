"""Rewrites the reasoning of every model family in one form: between `<think>` and `</think>`."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from os.path import commonprefix
from typing import NamedTuple

from rlctl.text.display import mark_escaper

OPEN, CLOSE = "<think>", "</think>"

_HARMONY_MESSAGE = re.compile(
    r"(?:<\|start\|>assistant)?(?P<header>(?:\s?to=[^\s<]{1,128}\s?)?<\|channel\|>.*?)(?:<\|message\|>|\Z)"
    r"(?P<body>.*?)(?:<\|(?:end|return|call)\|>|(?=<\|start\|>|<\|channel\|>)|\Z)",
    re.DOTALL,
)
_HARMONY_ROLE = re.compile(r"<\|start\|>\w*")
_GEMMA_OPENING = re.compile(r"<\|channel>(?:thought)?")
_without_tags = mark_escaper([OPEN, CLOSE])


class Style(NamedTuple):
    """How a model family marks its thinking."""

    marks: tuple[str, ...]
    """The strings that may be special tokens. The first identifies the family."""
    opening: str
    """What a prompt ends with if the chat template has begun the thinking."""
    rewrite: Callable[[str], str]
    """Rewrites a completion with `<think>` tags."""


def _from_harmony(text: str) -> str:
    """Turn the analysis channel into thinking. A tool call, which has a recipient, keeps its header."""

    def rewrite(message: re.Match[str]) -> str:
        header, body = message["header"], message["body"]
        if "to=" in header:
            return f"{header}<|message|>{body}"
        if header.startswith(("<|channel|>final", "<|channel|>commentary")):
            return body
        is_cut_off = message.end("body") == len(text)
        return OPEN + _without_tags(body) + ("" if is_cut_off else CLOSE)

    return _HARMONY_ROLE.sub("", _HARMONY_MESSAGE.sub(rewrite, text))


def _from_gemma(text: str) -> str:
    return _GEMMA_OPENING.sub(OPEN, text).replace("<channel|>", CLOSE)


def _from_mistral(text: str) -> str:
    return text.replace("[THINK]", OPEN).replace("[/THINK]", CLOSE)


TAGS = Style((OPEN, CLOSE), OPEN, str)
STYLES = (
    Style(
        ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"),
        "<|channel|>analysis<|message|>",
        _from_harmony,
    ),
    Style(("<|channel>", "<channel|>"), "<|channel>thought", _from_gemma),
    Style(("[THINK]", "[/THINK]"), "[THINK]", _from_mistral),
)
"""The families that have marks of their own."""


def style_of_template(render: Callable[[list[dict[str, str]]], str], marks: Collection[str]) -> Style | None:
    """Infer an unlisted family's style from what its chat template prints around a turn's reasoning.

    `render` gives the prompt for the model's turn, or the text of a finished conversation. `marks` are the
    tokenizer's added tokens. Plain words around the reasoning could also be part of an answer, so they do
    not count.
    """
    user = {"role": "user", "content": "rlctl-question"}
    answer = {"role": "assistant", "content": "rlctl-answer"}
    reasoned = answer | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "rlctl-reasoning")
    texts = [render(messages) for messages in ([user], [user, answer], [user, reasoned])]
    turn = texts[-1].removeprefix(commonprefix(texts))  # noqa: RUF071, since these are not paths
    match = re.match(r"\s*(.*?)\s*rlctl-reasoning\s*(.*?)\s*rlctl-answer", turn, re.DOTALL)
    if not match or CLOSE in match[2]:
        return None
    opening, closing = match.groups()
    used_marks = tuple(mark for mark in marks if mark.strip() and (mark in opening or mark in closing))
    if not all(any(mark in part for mark in used_marks) for part in (opening, closing)):
        return None

    def rewrite(text: str) -> str:
        text = text.replace(closing, CLOSE).replace(opening, OPEN)
        for mark in used_marks:
            text = text.replace(mark, "")
        return text

    return Style(used_marks, opening, rewrite)


def with_tags(text: str, styles: Sequence[Style]) -> str:
    """Rewrite the marks of these families as `<think>` tags."""
    for style in styles:
        text = style.rewrite(text)
    return text


def open_block(prompt: str, turn_header: str, styles: Sequence[Style]) -> str:
    """Return the mark with which a prompt has opened a think block and left it open, or an empty string.

    A prefill may follow the mark. Only the text after the last `turn_header` is searched for that, since a
    user's message may mention the tag.
    """
    _, header, last_turn = prompt.rpartition(turn_header) if turn_header else ("", "", "")
    for style in (TAGS, *styles):
        if prompt.rstrip().endswith(style.opening):
            return prompt[prompt.rindex(style.opening) :]
        if header and style.opening in last_turn:
            block = style.rewrite(last_turn[last_turn.rindex(style.opening) :])
            if CLOSE not in block:
                return style.opening
    return ""


def after_thinking(text: str) -> str:
    """Return the text after the last think block. A block that is never closed takes the rest of the text."""
    return text.rpartition(CLOSE)[2].partition(OPEN)[0]


def thinking_predicate(text: str) -> Callable[[int], bool]:
    """Return a function that tells whether a position of the text lies inside a think block.

    The text is searched once, since a long completion may have thousands of positions to test.
    """
    tags = list(re.finditer(f"{OPEN}|{CLOSE}", text))
    ends = [tag.end() for tag in tags]
    is_open = [False, *(tag[0] == OPEN for tag in tags)]
    return lambda position: is_open[bisect_right(ends, position)]
