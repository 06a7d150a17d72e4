"""Calls the user's reward function, and reads what it returns.

This is apart from `python.py` so that the function's process starts without pydantic.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput, failure
from rlctl.system.user_code import Awaiter, finite, load_callable
from rlctl.text.display import encodable, truncate_at_word

_MAX_EXTRAS = 256
_MAX_NAME_LENGTH = 128
_MAX_TEXT_LENGTH = 2**20


def load(settings: Mapping[str, Any]) -> RewardFunction:
    """Import the function that the keys of a `PythonReward` name."""
    function = load_callable(Path(settings["path"]), settings["function"])
    resolve = Awaiter([function])

    def score(sample: RewardInput) -> RewardOutput:
        result = function(solution_str=sample.response, **sample.truth._asdict(), **settings["kwargs"])
        return _parse_result(resolve(result))

    return score


def _parse_result(result: Any) -> RewardOutput:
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
        shown = truncate_at_word(repr(result), 200)
        return failure(f"it returned {shown}, and not a finite number or a dict with one as 'score'")
    numbers = {encodable(str(key)): finite(item) for key, item in metadata.items()}
    extras = {key: number for key, number in numbers.items() if number is not None}
    feedback = encodable(metadata["feedback"]) if isinstance(metadata.get("feedback"), str) else None
    answer = None
    if "pred" in metadata:
        answer = "" if metadata["pred"] is None else encodable(str(metadata["pred"]))
    # Each extra is stored with the sample, and as a metric.
    for size, unit, limit in (
        (len(extras), "numbers besides its score", _MAX_EXTRAS),
        (max(map(len, extras), default=0), "characters in the name of a number", _MAX_NAME_LENGTH),
        (len(feedback or ""), "characters of feedback", _MAX_TEXT_LENGTH),
        (len(answer or ""), "characters in its pred", _MAX_TEXT_LENGTH),
    ):
        if size > limit:
            return failure(f"it returned {size:,} {unit}, and the limit is {limit:,}")
    return RewardOutput(score, extras, feedback=feedback, answer=answer)
