"""Whether a reply's final answer is right. rlctl finds the answer; math-verify compares it.

math-verify's own search takes any number that it can find, which rewards a reply that lists many.
"""

import logging
import re
from fractions import Fraction
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off; ours is a kill

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LISTING = re.compile(r"(?:[\s,;$]|\\[()\[\],;]|\\q?quad|\band\b|\bor\b|\\text\{[\sa-z,]{0,7}\})*")
# `####` is also a Markdown heading, so with words after it, it counts on the last line only.
_MARKER = re.compile(r"(?im)####(?=[^a-z\n]*$|.*\s*\Z)|<answer>|\banswer\b\**\s*(?:is\b:?|[:=])")
_FORMULA = re.compile(r"(?s)\$\$(.+?)\$\$|\$(?!\s)([^$\n]+?)(?<!\s)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_WORD = re.compile(r"(?<![\\\w])(?:[a-zA-Z]{2,}|[aAI](?= ))|'s\b")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mbox)\s*\{([^{}]*)\}")
_QUANTITY = re.compile(r"(-?[\d.,/]+)\s+[a-zA-Z]{3}[a-zA-Z ]*")  # such as "18 dollars"
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = re.compile(rf"(?<=\d)\s*(\\text\s*\{{)?\s*({'|'.join(_POWERS)})s?\b(?(1)[^{{}}]*\}})")
_SPELLINGS = {
    r"\N{MINUS SIGN}|(?<!\d)\N{EN DASH}(?=\d)|\b(?:negative|Negative) (?=\d)": "-",
    r"\N{DEGREE SIGN}": r"^\\circ",
    r"\N{GREEK SMALL LETTER PI}": r"\\pi ",
    r"(?:\N{SQUARE ROOT}|(?<![\\\w])sqrt)(?:\(([^()]*)\)|(\d+))": r"\\sqrt{\1\2}",
    r"(?<=\d)\\[, ](?=\d{3}\b)": "",
    r"\*\*(?!\d)|(?<!\w)\*\*|</answer>": "",
}


def is_correct(response: str, answer: str) -> bool:
    found, expected = final_answer(_respell(response)), _respell(answer)
    if _BOX.search(expected):
        expected = _last_boxes(expected)
    quantity = _QUANTITY.fullmatch(_TEXT.sub(r" \1 ", found).strip())
    readings = [found, quantity.group(1) if quantity else ""]
    return any(_equal(reading, expected) for reading in readings if reading)


def ballot(response: str) -> str:
    """The final answer, spelt so that a number is the same as a decimal and as a fraction."""
    found = re.sub(r"[\s$]|(?<=\d),(?=\d{3}\b)", "", final_answer(_respell(response)))
    plain = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", found)
    return str(Fraction(plain)) if re.fullmatch(r"-?\d{1,50}(\.\d{1,50}|/[1-9]\d{0,50})?", plain) else found


def final_answer(response: str) -> str:
    """The last box; else what follows `####` or "the answer is"; else the last sentence's one expression."""
    if _BOX.search(response):
        return _last_boxes(response)
    response = _FORMULA.sub(lambda formula: " ".join(formula.group().split()), response)
    marked = [_sentences(rest, 0) for rest in _MARKER.split(response)[1:]]
    candidates = [sentence for sentences in reversed(marked) for sentence in sentences]
    for sentence in candidates or _sentences(response, -1)[-1:]:
        if _is_mathematical(sentence):
            return _only_expression(sentence)
    return candidates[0] if candidates else response.strip().rstrip(".")  # an answer in words


def _respell(text: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    # math-verify drops a trailing word as a unit, and "3 million" is not 3.
    return _SCALE.sub(lambda scale: rf"\cdot10^{{{_POWERS[scale.group(2)]}}}", text)


def _sentences(text: str, line: int) -> list[str]:
    """Of the first line that is not blank, or of the last."""
    lines = [each.strip() for each in text.split("\n") if each.strip()]
    return [each.rstrip(".") for each in re.split(r"(?<=[.!?])\s+", lines[line])] if lines else []


def _is_mathematical(text: str) -> bool:
    return bool(re.search(r"\d|\\[a-z]", text) or _FORMULA.search(text))


def _only_expression(sentence: str) -> str:
    """What is left between a sentence's words, if that is one thing. Of an equation, its last side."""
    if re.search(r"(?i)\bnot\b|n't\b", sentence):
        return ""
    formulas = ["".join(groups) for groups in _FORMULA.findall(sentence)]
    prose = _TEXT.sub(r" \1 ", _FORMULA.sub(" and ", sentence)).rpartition("=")[2]
    pieces = (piece.strip(" ,;:$\"'").rstrip(" .!?-/(") for piece in _WORD.split(prose))
    found = {piece.strip() for piece in (*formulas, *filter(_is_mathematical, pieces))}
    return found.pop() if len(found) == 1 else ""


def _equal(found: str, expected: str) -> bool:
    if found.split() == expected.split():
        return True
    if re.search(r"\d\s+\d+(?![\d/])", found):  # a list of numbers, which math-verify would run together
        return False
    gold, given = _parse(expected), _parse(found)
    return bool(verify(gold, given, timeout_seconds=None)) and not _differ_when_tiny(gold[0], given[0])


def _last_boxes(text: str) -> str:
    """The last box's content. Boxes that stand in a list are one answer: the set of them."""
    contents: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        if not _LISTING.fullmatch(text, end, box.start()):
            contents = []
        depth = 1
        for brace in re.compile(r"\\.|[{}]").finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace.group(), 0)
            if depth == 0:
                contents.append(text[box.end() : brace.start()].strip())
                end = brace.end()
                break
        else:
            return ""  # cut off inside the box
    return ", ".join(dict.fromkeys(contents))


def _parse(latex: str) -> list[Any]:
    boxed = rf"\boxed{{{latex.strip('$ ')}}}"
    parsed: list[Any] = parse(boxed, [LatexExtractionConfig()], parsing_timeout=None)
    return parsed


def _differ_when_tiny(gold: Any, given: Any) -> bool:
    """math-verify rounds to 6 decimals, which makes all very small numbers equal."""
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in (gold, given)):
        return False
    try:
        first, second = abs(complex(gold)), abs(complex(given))
        return first < 1e-4 and abs(complex(gold - given)) > 1e-3 * max(first, second) + 1e-100
    except (TypeError, ValueError, OverflowError):
        return False
