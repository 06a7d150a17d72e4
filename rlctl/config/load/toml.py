"""Reads one recipe file, and refuses backslashes that TOML would silently turn into control characters."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlctl.config.load.paths import path_values
from rlctl.errors import BadInput
from rlctl.text import utf8
from rlctl.text.display import one_line

MAX_BYTES = 2**20
_ESCAPES = {
    "\0": r"\u0000 is not allowed in a path",
    "\b": r"\b is a backspace",
    "\t": r"\t is a tab",
    "\n": r"\n is a line break",
    "\f": r"\f is a form feed",
    "\r": r"\r is a carriage return",
}
_ESCAPE_IN_PATH = re.compile(r"[\0\b\t\n\f\r]")
# Prose has tabs and line breaks, but these were LaTeX: \boxed, \frac, \text, \times, \neq, \right.
_ESCAPE_IN_PROSE = re.compile(r"[\b\f]|\t(ext\w*\{|imes\b|heta\b)|(?<= )\neq |\right")
_FILE_NAME = re.compile(r"[\w.:/~*\\\t\n\r-]{1,500}\.[a-z]\w{0,7}")


def read(path: Path, source: str) -> dict[str, Any]:
    """Parse a recipe file. `source` is the file's name in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(source, f"cannot be read ({error.strerror})", "Check its permissions.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(source, "a recipe may be at most 1 MiB", "Give the recipe, not the data.")
    text = re.sub(r"\r\n?", "\n", utf8.decode(data, source))
    try:
        recipe = tomllib.loads(text)
        _check_backslashes(recipe, source, path.parent)
    except RecursionError:
        raise BadInput(source, "its values are nested too deeply", "Give the recipe, not the data.") from None
    except ValueError as error:  # a syntax error, or a number with thousands of digits
        cause = f"it is not valid TOML: {error}"
        if position := re.search(r"at line (\d+), column \d+\)$", cause):
            line = text.split("\n")[int(position[1]) - 1]
            cause += f"\n  {one_line(line, 120)}"
        fix = "Correct the syntax. Pasted text may have typographic quotes or invisible no-break spaces."
        raise BadInput(source, cause, fix) from None
    return recipe


def _strings(container: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each string's dotted key, the table or list that contains the string, and its slot there."""
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for slot, value in items:
        if isinstance(value, str):
            yield f"{prefix}{slot}", container, slot
        elif isinstance(value, dict | list):
            yield from _strings(value, f"{prefix}{slot}.")


def _check_backslashes(recipe: dict[str, Any], source: str, folder: Path) -> None:
    """Refuse backslashes that TOML took for escapes, and turn those that remain in a path into slashes."""
    paths = {(id(value.container), value.slot) for value in path_values(recipe)}
    for key, container, slot in _strings(recipe):
        text = container[slot]
        is_path = key == "extends" or (id(container), slot) in paths
        names_a_file = is_path or _FILE_NAME.fullmatch(text)  # as among a reward's kwargs
        if escape := (_ESCAPE_IN_PATH if names_a_file else _ESCAPE_IN_PROSE).search(text):
            raise BadInput(
                f"{source}: {key}",
                f"between double quotes a backslash begins an escape, and {_ESCAPES[escape[0][0]]}",
                "Write a path with /. Put other text in single quotes, which keep a backslash as it is.",
            )
        if is_path and not os.path.lexists(folder / text):
            if re.match(r"[A-Za-z]:[\\/]|\\\\", text):
                cause = f"{one_line(text, 120)} is a path on a Windows machine"
                raise BadInput(f"{source}: {key}", cause, "Give the path on this machine.")
            container[slot] = text.replace("\\", "/")
