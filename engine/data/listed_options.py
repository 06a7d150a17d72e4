"""Finds the options that a question lists in its own text."""

import re
from itertools import pairwise
from string import ascii_lowercase, ascii_uppercase

from rlctl.engine.data.multiple_choice import Choices

_LABEL = r"\**[(\[]?([A-Za-z]|\d\d?) ?[).:\]]\**"
_AT_LINE_START = re.compile(rf"(?m)^[ \t]*(?:[-*] )?{_LABEL}(?!(?<=\d\.)\d)")
_WITHIN_A_LINE = re.compile(rf"(?<!\S){_LABEL}(?= )")
_NUMBERS = [str(number) for number in range(27)]
# Letters come first, since a question may also number its statements.
_STYLES = (
    *(
        (pattern, list(letters))
        for pattern in (_AT_LINE_START, _WITHIN_A_LINE)
        for letters in (ascii_uppercase, ascii_lowercase)
    ),
    (_AT_LINE_START, _NUMBERS[:-1]),
    (_AT_LINE_START, _NUMBERS[1:]),
)


def find(text: str) -> Choices | None:
    """Return the last list of two options or more, since earlier lists belong to examples."""
    for pattern, labels in _STYLES:
        if marks := _last_run(list(pattern.finditer(text)), labels):
            texts = [text[mark.end() : after.start()] for mark, after in pairwise(marks)]
            texts.append(text[marks[-1].end() :].strip().partition("\n")[0])
            stripped = [option.strip().rstrip(",;").strip() for option in texts]
            return Choices("", stripped, [mark[1].upper() for mark in marks])
    return None


def _last_run(marks: list[re.Match[str]], labels: list[str]) -> list[re.Match[str]]:
    """Return the last marks whose labels count up from the first of `labels`."""
    best: list[re.Match[str]] = []
    run: list[re.Match[str]] = []
    for mark in marks:
        if mark[1] == labels[0]:
            run = [mark]
        elif 0 < len(run) < len(labels) and mark[1] == labels[len(run)]:
            run.append(mark)
            best = run
    return best
