"""Decides whether a completion's final answer is correct, and normalizes it for a majority vote."""

import re
from fractions import Fraction
from functools import lru_cache

from rlctl.rewards.math.equality import are_equal, is_rounding, normal_form
from rlctl.rewards.math.extraction import Answer, boxed_label, final_answer

_MAX_RESTATEMENTS = 8
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = re.compile(rf"(?<=\d)\s*(\\text\s*\{{\s*)?({'|'.join(_POWERS)})s?\b(?(1)[^{{}}]*\}})")
_NORMALIZATIONS = {
    r"\N{MINUS SIGN}|(?<!\d)\N{EN DASH}(?=\d)|\b(?:negative|Negative|(?<=is )minus) (?=\d)": "-",
    r"\N{DEGREE SIGN}": r"^\\circ ",
    r"\N{GREEK SMALL LETTER PI}|(?<![\\a-zA-Z])(?<!of )pi\b": r"\\pi ",
    r"\N{INFINITY}": r"\\infty ",
    r"\N{MULTIPLICATION SIGN}": r"\\times ",
    r"(?:(?<=is )|(?<=: )|(?<=boxed\{))(?:\N{ALMOST EQUAL TO}|\\approx) ?": "",
    r"\N{PLUS-MINUS SIGN}": r"\\pm ",
    r"\N{GREATER-THAN OR EQUAL TO}|>=": r"\\ge ",
    r"\N{LESS-THAN OR EQUAL TO}|<=(?!>)": r"\\le ",
    r"\N{NOT EQUAL TO}|=/=": r"\\ne ",
    r"\N{SUPERSCRIPT TWO}": "^2",
    r"\N{SUPERSCRIPT THREE}": "^3",
    r"(?:\N{SQUARE ROOT}|(?<![\\\w])sqrt)(?:\(([^()]*)\)|(\d+))": r"\\sqrt{\1\2}",
    r"(?<=\d)\\[, ](?=\d{3}\b)": "",
    r"\*\*(?!\d)|(?<!\w)\*\*|</answer>": "",
}


def is_correct(response: str, answer: str, finished: bool = True) -> bool:
    """Check the final answer. Several candidates must together be the label, or must all restate it."""
    candidates, unit = _answer_of(response, finished)
    expected = boxed_label(_normalize(answer))
    if not candidates:
        return False
    if are_equal(", ".join(candidates), expected, unit):
        return True
    if not 1 < len(candidates) <= _MAX_RESTATEMENTS:
        return False
    right = next((candidate for candidate in candidates if are_equal(candidate, expected, unit)), None)
    return right is not None and all(
        are_equal(other, expected)
        or are_equal(other, right)
        or is_rounding(other, right)
        or is_rounding(right, other)
        for other in candidates
    )


def normalized_answer(response: str, finished: bool = True) -> str:
    """Return the normalized final answer, without its unit. Equal decimals and fractions give one text."""
    candidates = _answer_of(response, finished).candidates
    return ",".join(sorted({_vote(candidate) for candidate in candidates}))


@lru_cache(maxsize=1)  # both functions above ask for the same answer
def _answer_of(response: str, finished: bool) -> Answer:
    return final_answer(_normalize(response), finished)


def _vote(candidate: str) -> str:
    text = normal_form(re.sub(r"^\s*[a-zA-Z]\s*=(?=[^=]*$)", "", candidate))
    plain = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    return str(Fraction(plain)) if re.fullmatch(r"-?\d{1,50}(\.\d{1,50}|/[1-9]\d{0,50})?", plain) else text


def _normalize(text: str) -> str:
    for pattern, replacement in _NORMALIZATIONS.items():
        text = re.sub(pattern, replacement, text)
    # A trailing word is taken for a unit, and "3 million" is not 3.
    return _SCALE.sub(lambda scale: rf"\cdot10^{{{_POWERS[scale.group(2)]}}}", text)
