"""Splits `data.prompt_template` into literal text and placeholders. Nothing in a template is evaluated."""

import re
from functools import lru_cache
from typing import NamedTuple

_COLUMN = r"[^\W\d](?:[\w .-]*\w)?"
_TOKEN = re.compile(
    # A command has two letters or more, so that the `\n{question}` of a shell's argument is no command.
    r"(?P<latex>\\[A-Za-z]{2,}(?:\{[^{}]*\})+)"
    rf"|\{{ *(?P<column>{_COLUMN})(?:\[(?P<index>[0-9]{{1,3}})\])? *\}}"
    rf"|(?P<formatted>\{{{_COLUMN}(?:![rsa]|:[<>^+,.0-9][^\s{{}}]*|\[[^{{}}]*)\}})"
    r"|\{\{|[{}]|\\|[^{}\\]+"
)


class Placeholder(NamedTuple):
    column: str
    item: int | None = None
    """The item of a list, counted from 0, as in `{choices[0]}`."""


@lru_cache(maxsize=8)
def parse(template: str) -> tuple[str | Placeholder, ...]:
    """Return the template's parts in order. Raises ValueError for a format such as `{price:.2f}`.

    Braces are text unless they hold a column's name, and the arguments of a LaTeX command are always text.
    `{{` is one brace, as in Python, and so is the `}}` that closes it. Any other `}}`, as in JSON, is two.
    """
    parts: list[str | Placeholder] = []
    open_braces: list[str] = []
    position = 0
    while token := _TOKEN.match(template, position):
        text, position = token[0], token.end()
        if token["formatted"]:
            raise ValueError(text)
        if token["column"]:
            parts.append(Placeholder(token["column"], int(token["index"]) if token["index"] else None))
            continue
        if text in ("{", "{{"):
            open_braces.append(text)
        elif text == "}" and open_braces and open_braces.pop() == "{{" and template.startswith("}", position):
            position += 1
        parts.append("{" if text == "{{" else text)
    return tuple(parts)


def columns_of(template: str) -> list[str]:
    """Return the columns that the template shows, each once."""
    return list(dict.fromkeys(part.column for part in parse(template) if isinstance(part, Placeholder)))
