"""Decides whether two answers, in LaTeX or plain text, are equal. `symbolic.py` compares the mathematics.

This module settles first what math-verify misreads: units, words, lists, and numbers that stand side by side.
"""

import re
from decimal import Decimal
from functools import cache
from types import ModuleType

from rlctl.rewards import deadline
from rlctl.rewards.math.units import TEXT, Quantity, is_a_word, split_unit, units_agree

_MAX_ANSWER_LENGTH = 2000  # characters more than the label has; parsing a page of text takes seconds
_NUMBER = r"-?\d+(?:\.\d+)?"
_NUMBER_THEN_A_NAME = rf"^{_NUMBER} (?:\\text\{{.*\}}|[a-z ]{{2,}}) [a-zA-Z]$"  # within `x = 2 maybe y = 3`
_DIGIT = r"\s*(?:(\d)|\{([^{}]*)\})"
# Applied in this order. Each gives one spelling to what has several.
_NORMALIZATIONS = {
    r"(?<!\\)\$|\\[()\[\]]|\\(?:boxed|fbox|displaystyle)\b|\\!": "",
    r"\\(?:vee|lor)\b": " or ",
    r"\\(?:wedge|land)\b": " and ",
    r"(?<!\\)\\[,;: ]|\\q?quad\b|~|\\text\s*\{\s*\}|\s+": " ",
    r"\\text\s*\{[\s,(]*(and|or)\b([^{}]*)\}": r" \1 \2 ",
    r"(?<![\\\w])[iI]nfinity\b": r"\\infty ",
    r"!=|\\not ?=": r"\\ne ",
    r"\s+": " ",
    r"^ | ?\.? ?$": "",
    r"^\\(?:text|textbf|mathbf|mathrm|mbox) ?\{ ?([^{}]*?) ?\}$": r"\1",
    rf"(\\[dt]?(?:frac|binom)){_DIGIT}{_DIGIT}": r"\1{\2\3}{\4\5}",
    r"([_^]) ?(\d+)(?= \d| ?\()": r"\1{\2}",
    r"(\\sqrt) ?(\d)(?= \d)": r"\1{\2}",
    r"(?<![\d./])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    # math-verify takes 2(9) for a mixed number, and adds.
    r"(?<=[\d)]) ?(?=(?:\\left)?\( ?\d)|(?<=\)) ?(?=\d)": r"\\cdot ",
}
_GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2}(?:(?:,|\{,\}| )\d{3})+(?:\.\d+)?")
_SIDE_BY_SIDE = re.compile(r"\d [\d{]|\d\{\d|^\{[\d.]+\} ?\{?\d")
_TIMES_A_POWER = r" ?(?:\\times|\\cdot|\*|x) ?10\^(?:\{([-+]?\d{1,3})\}|([-+]?\d{1,3}))"
_SCIENTIFIC = re.compile(
    rf"(?:^|(?<=[-=,(\[ ]))(\d+\.?\d*)(?:[eE]([-+]?\d{{1,3}})|{_TIMES_A_POWER})(?=$|[,)\]])"
)
_CHOICE = re.compile(
    r"(?:\\(?:text|textbf|mathbf|mathrm) ?\{ ?)?\(([A-E])\)(?: ?\})? ?(?!.*\b[A-E]\b)([\d\\-].*)"
)
_MIXED_UNITS = re.compile(r"\d +(?!and |or |mod )[a-z]{2,} +\d")  # as a product, 2 ft 3 would equal 3 ft 2
_CLOCK = re.compile(r"\d{1,2}:[0-5]\d")


def are_equal(predicted: str, expected: str, unit_after: str = "") -> bool:
    """Compare an answer with the label. `unit_after` is the unit in the words that follow the answer."""
    if len(predicted) > _MAX_ANSWER_LENGTH + len(expected):
        return False
    if choice := _CHOICE.fullmatch(re.sub(r"\\[ ,]|~", " ", predicted).strip()):  # such as "(B) 18"
        return are_equal(choice[1], expected) or are_equal(choice[2], expected, unit_after)
    predicted, expected = _normalize(predicted), _normalize(expected)
    given, gold = _quantity(predicted), _quantity(expected)
    if not given.value or not units_agree(given.unit or unit_after, gold.unit):
        return False
    percentages = [side.value for side in (given, gold) if side.unit == "%"]
    # 0.5% is not 0.5.
    needs_its_percent = len(percentages) == 1 and re.match(r"0?\.|\\[dt]?frac", percentages[0])
    if not needs_its_percent and _values_are_equal(given.value, gold.value):
        return True
    # A symbol that only one side has may be no unit after all: 25% is also 0.25, and `2 m` is also `2m`.
    return len(given.unit + gold.unit) == 1 and _values_are_equal(predicted, expected)


def is_rounding(decimal: str, exact: str) -> bool:
    """Whether `decimal`, such as 0.33 or 33.3%, is `exact` rounded to as many places as it shows.

    One place is too few: "0.3 or 0.27" is two guesses.
    """
    shown = re.fullmatch(r"(?:[a-zA-Z] = )?(-?\d+\.\d(?:\d+|(?=\\?%)))(\\?%)?", decimal)
    if not shown or len(exact) > _MAX_ANSWER_LENGTH:
        return False
    value: float | None = parser().real_value(_quantity(_normalize(exact)).value)
    if value is None:
        return False
    places = len(shown[1].partition(".")[2])
    return abs(value * (100 if shown[2] else 1) - float(shown[1])) <= 0.5 * 10.0**-places + 1e-12


def normal_form(answer: str) -> str:
    """Return the answer's value in a form that most equal answers share, without parsing it."""
    value = _written_out(_quantity(_normalize(answer[:_MAX_ANSWER_LENGTH])).value)
    return ",".join(_letters(value) or [_compact(value)])


def _normalize(latex: str) -> str:
    for pattern, replacement in _NORMALIZATIONS.items():
        latex = re.sub(pattern, replacement, latex)
    return latex


def _quantity(latex: str) -> Quantity:
    """Split an answer into value and unit. A list whose items all have one unit has that unit."""
    items = [split_unit(item) for item in re.split(r", | or | and ", latex)]
    if len(items) > 1 and items[0].unit and all(item.unit == items[0].unit for item in items):
        return Quantity(", ".join(item.value for item in items), items[0].unit)
    value, unit = split_unit(latex)
    sides = [side.strip() for side in value.split("=")]
    ungrouped = [re.sub(r"[^\d.-]", "", side) if _GROUPED_DIGITS.fullmatch(side) else side for side in sides]
    return Quantity(" = ".join(ungrouped), unit)


def _values_are_equal(predicted: str, expected: str) -> bool:
    if _compact(predicted) == _compact(expected):
        return True
    if re.fullmatch(r"-?[1-9]\d*", predicted) and re.fullmatch(r"-?[1-9]\d*", expected):
        return False
    given_words, gold_words = _letters(predicted), _letters(expected)
    if gold_words and (given_words or any(map(is_a_word, gold_words))):
        return given_words == gold_words
    if given_words and re.fullmatch(_NUMBER, expected):
        return False
    if _CLOCK.fullmatch(predicted) and _CLOCK.fullmatch(expected):  # as ratios, 3:30 and 1:10 are equal
        return predicted.lstrip("0") == expected.lstrip("0")
    if _is_ambiguous(predicted) or _MIXED_UNITS.search(TEXT.sub(r" \1 ", expected)):
        return False
    # `2e-1` is 0.2, unless it is meant as twice Euler's number minus 1.
    readings = dict.fromkeys([(_written_out(predicted), _written_out(expected)), (predicted, expected)])
    return any(parser().are_equivalent(*reading) for reading in readings)


def _compact(latex: str) -> str:
    """Remove LaTeX text commands, and every space that is not between two numbers."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(TEXT.sub(r" \1 ", latex).split()))


def _letters(latex: str) -> list[str]:
    """Return the sorted items of an answer that has only letters, such as `Amy`, `(B)` or `A, C`."""
    text = TEXT.sub(r" \1 ", latex).strip(" .!\"'*")
    if single := re.fullmatch(r"(?i)(?:option|choice)? ?\(?([^\W\d_]+)\)?", text):
        return [single[1].casefold()]
    if not re.fullmatch(r"(?:[^\W\d_]|[ ,'])+", text):
        return []
    items = re.split(r",|\band\b|\bor\b", text.casefold())
    return sorted({item.replace(" ", "") for item in items} - {""})


def _is_ambiguous(latex: str) -> bool:
    """Detect several candidates in an answer, of which math-verify would keep the last or make a sum."""
    if _SIDE_BY_SIDE.search(latex):
        return True
    for item in re.split(r"[,;]|\band\b|\bor\b", latex):
        sides = [side.strip() for side in item.split("=")]
        if len({Decimal(side) for side in sides if re.fullmatch(_NUMBER, side)}) > 1:
            return True
        starts_again = rf"(?<![\w\\]){re.escape(sides[0])}$|{_NUMBER_THEN_A_NAME}"
        if sides[0] and any(re.search(starts_again, side) for side in sides[1:-1]):
            return True
        if len(sides) > 1 and re.search(r"\b(?:not|never)\b|\\neq?\b", "=".join(sides[:-1])):
            return True
    return False


def _written_out(latex: str) -> str:
    """Rewrite scientific notation as an exact decimal, so that no rounding separates equal numbers."""

    def decimal(number: re.Match[str]) -> str:
        return format(Decimal(f"{number[1]}e{number[2] or number[3] or number[4]}"), "f")

    return _SCIENTIFIC.sub(decimal, latex)


@cache
def parser() -> ModuleType:
    """Import `symbolic.py`, which takes most of a second. Whole numbers and equal spellings never need it."""
    with deadline.suspended():
        from rlctl.rewards.math import symbolic

        symbolic.are_equivalent(r"\frac{1}{2}", "0.5")  # the first use is slow too
    return symbolic
