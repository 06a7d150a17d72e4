"""Parses the lists and objects that `json.dumps` or pandas wrote into a cell as text, and spots blanks."""

import ast
import json
import math
import re
import warnings
from typing import Any

_MAX_PYTHON_CHARS = 2**20  # Python's parser takes hundreds of bytes for each character
_STRING = r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?"""
_ITEM_END = re.compile(rf"""({_STRING}|[}}\]])(\s+(?=['"{{\[]))?""", re.DOTALL)


def parse_structure(text: str) -> list[Any] | dict[Any, Any] | None:
    """Parse a list or an object, in JSON or as a Python literal. Return None for any other text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = _parse_python(text.strip()) if len(text) <= _MAX_PYTHON_CHARS else None
    return value if isinstance(value, list | dict) else None


def _parse_python(text: str) -> Any:
    # NumPy prints an array with no commas, and Python would join its adjacent strings into one.
    text = _ITEM_END.sub(lambda item: f"{item[1]}," if item[2] else item[1], text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))  # only what JSON has too
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing, in any of the ways that file formats and pandas write that."""
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    if isinstance(value, list):
        return all(map(is_blank, value))
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null", "None", "nan")
    return value is None or value == b"" or (isinstance(value, float) and math.isnan(value))
