"""The functions of the `trl` reward. They are in TRL's signature, and give the scores of TRL 1.20's."""

from typing import Any

from rlctl.rewards import deadline
from rlctl.text.thinking import CLOSE, OPEN

Completion = str | list[dict[str, Any]]

# TRL's commands fix these two, whatever the length limit of the run is.
_LONGEST_TOKENS = 1280
_BUFFER_TOKENS = 256


def accuracy_reward(completions: list[Completion], solution: list[Any] | None = None) -> list[float | None]:
    """1 if math-verify finds the solution in LaTeX, and None if it cannot parse the solution."""
    return list(map(_verify, map(_text, completions), _required(solution)))


def reasoning_accuracy_reward(
    completions: list[Completion], solution: list[Any] | None = None
) -> list[float | None]:
    """Like `accuracy_reward`, for what follows the thinking. Thinking that never ends gets 0."""
    return [
        _verify(text.rpartition(CLOSE)[2], expected) if CLOSE in text else 0.0
        for text, expected in zip(map(_text, completions), _required(solution), strict=True)
    ]


def think_format_reward(completions: list[Completion]) -> list[float]:
    """1 if the completion starts by opening its only block of thinking, and closes the block."""
    texts = map(_text, completions)
    return [float(text.startswith(OPEN) and text.count(OPEN) == 1 and CLOSE in text) for text in texts]


def get_soft_overlong_punishment(completion_ids: list[list[int]]) -> list[float]:
    """DAPO's penalty, which falls from 0 to -1 over the last tokens before the limit."""
    excesses = (len(tokens) - (_LONGEST_TOKENS - _BUFFER_TOKENS) for tokens in completion_ids)
    return [max(-1.0, min(0.0, -excess / _BUFFER_TOKENS)) for excess in excesses]


def _required(solution: list[Any] | None) -> list[Any]:
    if solution is None:
        raise ValueError("the rows have no column `solution`. Rename the column with the answers")
    return solution


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[0].get("content") or ""


def _verify(text: str, solution: Any) -> float | None:
    with deadline.suspended():
        from latex2sympy2_extended import NormalizationConfig
        from math_verify import LatexExtractionConfig, parse, verify

    expected = parse(str(solution), parsing_timeout=10)
    if not expected:
        return None
    latex = LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=NormalizationConfig(units=True),
    )
    found = parse(text, [latex], extraction_mode="first_match", parsing_timeout=10)
    return float(verify(expected, found, timeout_seconds=5))
