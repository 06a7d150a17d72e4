"""Whether a reply's final answer is right. rlctl finds the answer; math-verify compares it.

math-verify's own search takes any number that it can find, which rewards a reply that lists many.
"""

import logging
import re
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off; ours is a kill

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LISTING = re.compile(r"(?:[\s,;$]|\\[()\[\],;]|\\q?quad|\band\b|\bor\b|\\text\{[\sa-z,]{0,7}\})*")
# `####` is also a Markdown heading, so with words after it, it counts on the last line only.
_MARKER = re.compile(r"(?im)####(?=[^a-z\n]*$|.*\s*\Z)|\banswer\b\**\s*(?:is\b:?|[:=])")
_FORMULA = re.compile(r"\$\$(.+?)\$\$|\$(?!\s)([^$]+?)(?<!\s)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?%?"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_SCALE = re.compile(
    r"(?:\\(?:text|mathrm|mbox)\s*\{\s*|\s)(hundred|thousand|million|billion|trillion)s?\b\s*\}?"
)
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}


def is_correct(response: str, answer: str) -> bool:
    found = final_answer(response.replace("\N{MINUS SIGN}", "-"))
    if not found:
        return False
    expected = (_last_boxes(answer) if _BOX.search(answer) else answer).replace("\N{MINUS SIGN}", "-")
    if "".join(found.split()) == "".join(expected.split()):
        return True
    gold, given = _parse(expected), _parse(found)
    return bool(verify(gold, given, timeout_seconds=None)) and not _differ_when_tiny(gold[0], given[0])


def final_answer(response: str) -> str:
    """The last box; else what follows `####` or "the answer is"; else the last sentence's only number."""
    if _BOX.search(response):
        return _last_boxes(response)
    *before, rest = _MARKER.split(response)
    lines = [line for line in rest.replace("**", "").split("\n") if line.strip()]
    if not lines:
        return ""
    sentences = re.split(r"(?<=[.!?])\s+", (lines[0] if before else lines[-1]).strip())
    sentence = sentences[0 if before else -1].rstrip(".!")
    if formulas := _FORMULA.findall(sentence):
        others = _NUMBER.search(_FORMULA.sub(" ", sentence))
        return "".join(formulas[0]) if len(set(formulas)) == 1 and not others else ""
    if not _WORD.search(sentence) and not re.search(r"[\d,]\s+\d", sentence):
        return sentence.rpartition("=")[2].strip()
    sentence = sentence.rpartition("=")[2]
    numbers = {number.replace("$", "") for number in _NUMBER.findall(sentence)}
    if not numbers:
        return sentence.strip()
    scale = _SCALE.search(sentence)
    return numbers.pop() + (scale.group() if scale else "") if len(numbers) == 1 else ""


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
    # math-verify drops a trailing word as a unit, and "3 million" is not 3.
    latex = _SCALE.sub(lambda word: rf" \cdot 10^{{{_POWERS[word.group(1)]}}}", latex.strip("$ "))
    parsed: list[Any] = parse(rf"\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)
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
