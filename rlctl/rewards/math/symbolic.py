"""Compares two answers symbolically with math-verify, and corrects the cases that it misjudges."""

import logging
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off; ours is a kill

_EXTRACTION = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)


def real_value(latex: str) -> float | None:
    """Return the value of an answer that is a real number or assigns one to a variable, or else None."""
    parsed = _parse(latex)
    value = _without_its_name(parsed[0]) if parsed else None
    return float(value) if isinstance(value, sympy.Expr) and value.is_number and value.is_real else None


def are_equivalent(predicted: str, expected: str) -> bool:
    gold, given = _parse(expected), _parse(predicted)
    if not gold or not given:
        return False
    gold_range, given_range = _range(gold[0], expected), _range(given[0], predicted)
    if gold_range is not None and given_range is not None:
        names = [parsed.free_symbols for parsed in (gold[0], given[0]) if parsed.free_symbols]
        return names[0:1] == names[-1:] and bool(verify(gold_range, given_range, timeout_seconds=None))
    if _is_unsolved(given[0], gold[0]) or _lost_an_item(predicted, given[0]):
        return False
    return bool(verify(gold, given, timeout_seconds=None)) and not _differ_when_tiny(gold[0], given[0])


@lru_cache(maxsize=1024)
def _parse(latex: str) -> list[Any]:
    """Return the expression, if any, and then its text. What does not parse is not searched for parts."""
    boxed = rf"\boxed{{{latex}}}"
    parsed: list[Any] = parse(boxed, [_EXTRACTION], extraction_mode="first_match", parsing_timeout=None)
    return parsed


def _lost_an_item(latex: str, parsed: Any) -> bool:
    """Detect a list that math-verify cut: if it does not parse, only what follows the last `=` is kept."""
    before = latex.rpartition("=")[0]
    is_list = re.search(r"(?:\d|=.*)[\s}]*(?:[,;]|\band\b|\bor\b)", re.sub(r"\(.*?\)|\d,\d{3}", "", before))
    return bool(is_list) and isinstance(parsed, sympy.Expr)


def _without_its_name(parsed: Any) -> Any:
    r"""Return the right side of `x = 2`, and of `x \in [1, 2]`, which is also parsed as an equation."""
    return parsed.rhs if isinstance(parsed, sympy.Eq) and parsed.lhs.is_Symbol else parsed


def _is_solved(relation: Any) -> bool:
    """Whether a relation has a variable alone on one side, and a number on the other."""
    if not isinstance(relation, sympy.Rel):
        return False
    left, right = relation.lhs, relation.rhs
    return bool((left.is_Symbol and right.is_number) or (right.is_Symbol and left.is_number))


def _range(parsed: Any, latex: str) -> Any:
    """Return the set of numbers that an interval or solved inequalities stand for, or else None."""
    parsed = _without_its_name(parsed)
    if isinstance(parsed, sympy.Interval | sympy.Union):
        return None if parsed.free_symbols else parsed
    if isinstance(parsed, sympy.And | sympy.FiniteSet) and len(parsed.free_symbols) == 1:
        ranges = [_range(part, latex) for part in parsed.args]
        if any(part is None for part in ranges):
            return None
        is_intersection = isinstance(parsed, sympy.And) or " and " in latex
        return sympy.Intersection(*ranges) if is_intersection else sympy.Union(*ranges)
    if not _is_solved(parsed) or isinstance(parsed, sympy.Eq):
        return None
    try:
        return parsed.as_set()
    except (TypeError, ValueError, NotImplementedError):  # such as for a complex bound
        return None


def _is_unsolved(given: Any, gold: Any) -> bool:
    """Detect an unsolved equation. math-verify solves both sides, so it would accept `2x = 4` for `x = 2`."""
    gold_parts = gold.args if isinstance(gold, sympy.And) else [gold]
    if not all(map(_is_solved, gold_parts)) or not isinstance(given, sympy.Rel):
        return False
    return not (given.lhs.is_Symbol or given.rhs.is_Symbol) and given.free_symbols == gold.free_symbols


def _differ_when_tiny(gold: Any, given: Any) -> bool:
    """Tell very small numbers apart, which math-verify rounds to 6 decimals and finds equal."""
    gold, given = _without_its_name(gold), _without_its_name(given)
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in (gold, given)):
        return False
    try:
        first, second = abs(complex(gold)), abs(complex(given))
        return first < 1e-4 and abs(complex(gold - given)) > 1e-3 * max(first, second) + 1e-100
    except (TypeError, ValueError, OverflowError):
        return False
