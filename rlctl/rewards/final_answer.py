"""Finds the answers that a completion marks with `<answer>` tags or with `\\boxed{}`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")


class Marked(NamedTuple):
    text: str
    start: int
    end: int
    """`start` and `end` include the tags or the box."""


def tagged(completion: str) -> list[Marked]:
    return [Marked(match[1], *match.span()) for match in _TAGGED.finditer(completion)]


def boxed(completion: str) -> Iterator[Marked]:
    """Yield each box that is closed, apart from those inside another box."""
    box, depth = None, 0
    for token in _BOX_OR_BRACE.finditer(completion):
        if token[0].endswith("{") and token[0] != "\\{":
            box = box or (token if len(token[0]) > 1 else None)
            depth += 1 if box else 0
        elif token[0] == "}" and box:
            depth -= 1
            if not depth:
                yield Marked(completion[box.end() : token.start()], box.start(), token.end())
                box = None
