"""The user's reward function: calling it, and reading what it returns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from rlctl.fields import Text
from rlctl.rewards.base import FunctionReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput
from rlctl.system.user_code import Awaiter, find, finite
from rlctl.text.display import encodable, whole_words

_MOST_NUMBERS, _LONGEST_NAME, _LONGEST_TEXT = 256, 128, 2**20


class PythonReward(FunctionReward):
    """Your own function, called as verl calls it."""

    type: Literal["python"]
    path: Text
    """The Python file."""
    function: Text = "compute_score"
    """The function's name."""
    kwargs: dict[str, Any] = {}
    """More keyword arguments for it."""


def load(reward: "PythonReward") -> RewardFunction:
    function = find(Path(reward.path), reward.function)
    settled = Awaiter([function])

    def grade(case: RewardInput) -> RewardOutput:
        result = function(solution_str=case.response, **case.truth._asdict(), **reward.kwargs)
        return _read(settled(result))

    return grade


def _read(result: Any) -> RewardOutput:
    """A number, a (number, metadata) pair, or a dict with `score`. Other finite numbers are logged."""
    value = result
    extras: Mapping[Any, Any] = {}
    if isinstance(result, Mapping):
        value, extras = result.get("score"), {key: inner for key, inner in result.items() if key != "score"}
    elif isinstance(result, tuple | list) and len(result) in (1, 2):
        value, extras = result[0], result[-1] if isinstance(result[-1], Mapping) else {}
    if (number := finite(value)) is None:
        shown = whole_words(repr(result), 200)
        cause = f"it returned {shown}, and not a finite number or a dict with one as 'score'"
        return RewardOutput(0.0, {}, cause)
    converted = {encodable(str(key)): finite(inner) for key, inner in extras.items()}
    numbers = {key: inner for key, inner in converted.items() if inner is not None}
    feedback, answer = extras.get("feedback"), extras.get("pred")
    vote = "" if answer is None else encodable(str(answer))
    grade = RewardOutput(
        number,
        numbers,
        feedback=encodable(feedback) if isinstance(feedback, str) else None,
        answer=vote if "pred" in extras else None,
    )
    excess = _excess(grade)
    return RewardOutput(0.0, {}, excess) if excess else grade


def _excess(grade: RewardOutput) -> str | None:
    """Which limit a grade is past, if any. Each of its numbers is stored with the sample, and as a metric."""
    sizes = (
        (len(grade.extras), "numbers besides its score", _MOST_NUMBERS),
        (max(map(len, grade.extras), default=0), "characters in the name of a number", _LONGEST_NAME),
        (len(grade.feedback or ""), "characters of feedback", _LONGEST_TEXT),
        (len(grade.answer or ""), "characters in its pred", _LONGEST_TEXT),
    )
    for size, unit, limit in sizes:
        if size > limit:
            return f"it returned {size:,} {unit}, and the limit is {limit:,}"
    return None
