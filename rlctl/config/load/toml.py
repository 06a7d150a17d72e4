"""Reading one recipe file as editors save it, and naming what keeps it from meaning what was typed."""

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
    "\0": r"\u0000 is no character of a path",
    "\b": r"\b is a backspace",
    "\t": r"\t is a tab",
    "\n": r"\n is a line break",
    "\f": r"\f is a form feed",
    "\r": r"\r is a carriage return",
}
_IN_A_PATH = re.compile(r"[\0\b\t\n\f\r]")
# Prose has tabs and line breaks, but these were LaTeX: \boxed, \frac, \text, \times, \neq, \right.
_IN_PROSE = re.compile(r"[\b\f]|\t(ext\w*\{|imes\b|heta\b)|(?<= )\neq |\right")
_FILE_NAME = re.compile(r"[\w.:/~*\\\t\n\r-]{1,500}\.[a-z]\w{0,7}")
_BEGINS_AN_ESCAPE = "between double quotes a backslash begins an escape"
_KEEP_BACKSLASHES = "Write a path with /. Put other text in single quotes, which keep a backslash as it is."
# What a line that is not TOML may have in it, with the cause and the fix. The first match wins.
_SLIPS = (
    (r"^\s*(```|~~~)", "it is Markdown's fence around code", "Remove the fence's two lines."),
    (r"[\u2018-\u201f«»]", "it has typographic quotes", 'Use straight ones: "...".'),
    (r"[\xa0\u2000-\u200b\u202f\u3000\ufeff]", "it has a no-break or invisible space", "Type it anew."),
    (r"[\u2010-\u2015\u2212]", "it has a typographic dash", "Use a plain hyphen: -."),
    (r"=\s*(True|False|TRUE|FALSE)\b", "true and false are in lower case", "Write it so."),
    (r"=\s*-?\d+,\d", "a number has a comma", "Write it as 0.5, or as 1000."),
    (r"=\s*-?(\.\d|\d+\.(?!\d))", "a point needs a digit on both sides", "Write it as 0.5, or as 1e-5."),
    (r"=\s*(?!true|false)[A-Za-z/~]", "text needs quotes", 'Write it as "...", and a path with /.'),
)


def read(path: Path, source: str) -> dict[str, Any]:
    """`source` is what errors call the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInput(source, "a recipe may be at most 1 MiB", "Give the recipe, not the data.")
        text = re.sub(r"\r\n?", "\n", utf8.decode(data, source))
    except OSError as error:
        raise BadInput(source, f"cannot be read ({error.strerror})", "Check its permissions.") from None
    try:
        table = tomllib.loads(text)
        _mend_backslashes(table, source, path.parent)
    except RecursionError:
        raise BadInput(source, "its values are nested too deeply", "Give the recipe, not the data.") from None
    except ValueError as error:  # TOML's own errors, and a number of thousands of digits
        raise BadInput(source, *_explain(str(error), text)) from None
    return table


def _explain(complaint: str, text: str) -> tuple[str, str]:
    """tomllib has the position only in its message, and not at all for the end of the text."""
    lines, at = text.split("\n"), re.search(r"at line (\d+), column \d+\)$", complaint)
    number = int(at[1]) if at else len(lines)
    line = lines[number - 1][:2000]
    cause, fix = complaint, "Mend that line."
    if "\\" in line and re.match(r"Unescaped '\\'|Invalid hex|Escaped character", complaint):
        cause, fix = _BEGINS_AN_ESCAPE, _KEEP_BACKSLASHES
    elif not complaint.startswith("Cannot "):  # a key that is given twice, on a line that is in order
        code = re.sub(r""""[^"]*"|'[^']*'|#.*""", '""', line)  # text and comments may hold anything
        cause, fix = next(((why, how) for slip, why, how in _SLIPS if re.search(slip, code)), (cause, fix))
    return f"line {number} is not valid TOML: {cause}\n  {one_line(line, 120)}".rstrip(), fix


def _texts(holder: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each text's key, and the table or list and the slot that it is in."""
    for slot, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, str):
            yield f"{key}{slot}", holder, slot
        elif isinstance(value, dict | list):
            yield from _texts(value, f"{key}{slot}.")


def _mend_backslashes(table: dict[str, Any], source: str, folder: Path) -> None:
    """Refuse those that TOML took for escapes, and read those that remain in a path as Windows does."""
    paths = {(id(value.holder), value.slot) for value in path_values(table)}
    for key, holder, slot in _texts(table):
        text, place = holder[slot], f"{source}: {key}"
        is_path = key == "extends" or (id(holder), slot) in paths
        names_a_file = is_path or _FILE_NAME.fullmatch(text)  # as among a reward's kwargs
        if found := (_IN_A_PATH if names_a_file else _IN_PROSE).search(text):
            cause = f"{_BEGINS_AN_ESCAPE}, and {_ESCAPES[found[0][0]]}"
            raise BadInput(place, cause, _KEEP_BACKSLASHES)
        if is_path and not os.path.lexists(folder / text):
            if re.match(r"[A-Za-z]:[\\/]|\\\\", text):
                cause = f"{one_line(text, 120)} is a path on a Windows machine"
                raise BadInput(place, cause, "Give the path that it has on this one.")
            holder[slot] = text.replace("\\", "/")
