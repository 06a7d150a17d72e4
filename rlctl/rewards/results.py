"""Reads what a user's reward function gives for one completion."""

from collections.abc import Mapping
from typing import Any

from rlctl.rewards.types import RewardOutput, failure
from rlctl.system.user_code import finite
from rlctl.text.display import encodable, truncate_at_word

_MAX_EXTRAS = 256
_MAX_NAME_LENGTH = 128
_MAX_TEXT_LENGTH = 2**20


def parse_result(result: Any) -> RewardOutput:
    """Read a number, a (number, metadata) pair, or a dict with `score`. Other finite numbers are logged."""
    value = result
    metadata: Mapping[Any, Any] = {}
    if isinstance(result, Mapping):
        value = result.get("score")
        metadata = {key: item for key, item in result.items() if key != "score"}
    elif isinstance(result, tuple | list) and len(result) in (1, 2):
        value = result[0]
        metadata = result[-1] if isinstance(result[-1], Mapping) else {}
    if (score := finite(value)) is None:
        return failure(f"it returned {shown(result)}, and not a finite number or a dict with one as 'score'")
    numbers = {encodable(str(key)): finite(item) for key, item in metadata.items()}
    extras = {key: number for key, number in numbers.items() if number is not None}
    feedback = encodable(metadata["feedback"]) if isinstance(metadata.get("feedback"), str) else None
    answer = None
    if "pred" in metadata:
        answer = "" if metadata["pred"] is None else encodable(str(metadata["pred"]))
    return within_limits(RewardOutput(score, extras, feedback=feedback, answer=answer))


def within_limits(output: RewardOutput) -> RewardOutput:
    """Return the output, or a failure if it has too much to store with a sample and as metrics."""
    names = [*output.extras, *output.logged]
    for size, unit, limit in (
        (len(output.extras), "numbers besides its score", _MAX_EXTRAS),
        (len(output.logged), "columns through log_extra", _MAX_EXTRAS),
        (max(map(len, names), default=0), "characters in the name of a number or column", _MAX_NAME_LENGTH),
        (len(output.feedback or ""), "characters of feedback", _MAX_TEXT_LENGTH),
        (len(output.answer or ""), "characters in its pred", _MAX_TEXT_LENGTH),
        (sum(map(len, output.logged.values())), "characters through log_extra", _MAX_TEXT_LENGTH),
    ):
        if size > limit:
            return failure(f"it returned {size:,} {unit}, and the limit is {limit:,}")
    return output


def shown(result: Any) -> str:
    return truncate_at_word(repr(result), 200)
