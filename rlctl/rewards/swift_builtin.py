"""The `swift` reward, which gives the scores of the reward functions that ms-swift knows by name."""

import math
import re
from functools import partial
from typing import Literal, Self

from pydantic import model_validator

from rlctl.errors import BadInput
from rlctl.rewards import deadline
from rlctl.rewards.base import FunctionReward, Scale
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput

SwiftFunction = Literal["accuracy", "format", "react_format", "cosine", "repetition", "soft_overlong"]
OPTIONS: dict[str, dict[str, float | None]] = {
    "cosine": {
        "cosine_min_len_value_wrong": -0.5,
        "cosine_max_len_value_wrong": 0.0,
        "cosine_min_len_value_correct": 1.0,
        "cosine_max_len_value_correct": 0.5,
        "cosine_max_len": None,
    },
    "repetition": {"repetition_n_grams": 3, "repetition_max_penalty": -1.0},
    "soft_overlong": {"soft_max_length": None, "soft_cache_length": None},
}
"""Each function's options with their defaults. A missing length is the completion's length limit."""
_COUNTS = ("cosine_max_len", "repetition_n_grams", "soft_max_length", "soft_cache_length")
# The atomic groups keep the time linear on a completion that repeats its tags.
_FORMATS = {
    "format": r"(?s)<think>(?>.*?</think>\s*<answer>).*</answer>",
    "react_format": r"(?s)<think>(?>.*?</think>\s*Action:).*?Action Input:.*",
}


class SwiftReward(FunctionReward):
    """One of ms-swift's built-in reward functions, with ms-swift's scores. ms-swift need not be installed."""

    type: Literal["swift"]
    function: SwiftFunction
    """The function's name. `accuracy` and `cosine` read the row's answer."""
    options: dict[str, float] = {}
    """The function's settings under the names of ms-swift's flags, such as `{ repetition_n_grams = 4 }`."""

    has_trial_value = False  # `accuracy` finds no answer in a bare number

    @property
    def needs_answer(self) -> bool:  # type: ignore[override]
        return self.function in ("accuracy", "cosine")

    @property
    def needs_token_count(self) -> bool:  # type: ignore[override]
        return self.function in ("cosine", "soft_overlong")

    @property
    def scale(self) -> Scale:  # type: ignore[override]
        return "relative" if self.function in OPTIONS else "pass_fail"

    @property
    def max_value(self) -> float | None:  # type: ignore[override]
        return None if self.function in OPTIONS else 1.0

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        place, known = f"reward {self.function}", OPTIONS.get(self.function, {})
        for name, value in self.options.items():
            if name not in known:
                raise BadInput(
                    place, f"it has no option {name!r:.80}", f"It has: {', '.join(known) or 'none'}."
                )
            if name in _COUNTS and (value < 1 or not value.is_integer()):
                raise BadInput(place, f"{name} is {value:g}", "Give an integer of 1 or more.")
        if self.function == "soft_overlong" and "soft_cache_length" not in self.options:
            raise BadInput(
                place, "it needs soft_cache_length", "Give the tokens over which the penalty grows."
            )
        return self

    def worst_value(self, max_response_tokens: int, tokens: int) -> float:
        options = self._with_defaults(max_response_tokens)
        if self.function == "cosine":
            extremes = [value for name, value in options.items() if "_value_" in name]
        elif self.function == "repetition":
            extremes = [0.0, options["repetition_max_penalty"]]
        elif self.function == "soft_overlong":
            extremes = [0.0, _overlong_penalty(options, max(max_response_tokens, tokens))]
        else:
            extremes = [0.0, 1.0]
        return max(extremes) if self.weight < 0 else min(extremes)

    def build(self, max_response_tokens: int) -> RewardFunction:
        return partial(_score, self.function, self._with_defaults(max_response_tokens))

    def _with_defaults(self, max_response_tokens: int) -> dict[str, float]:
        defaults = OPTIONS.get(self.function, {})
        options = {name: max_response_tokens if value is None else value for name, value in defaults.items()}
        return options | self.options


def _score(function: SwiftFunction, options: dict[str, float], sample: RewardInput) -> RewardOutput:
    if function in _FORMATS:
        return RewardOutput(float(bool(re.fullmatch(_FORMATS[function], sample.response))))
    if function == "repetition":
        share = _repeated_share(sample.response, int(options["repetition_n_grams"]))
        return RewardOutput(share * options["repetition_max_penalty"])
    if function == "soft_overlong":
        return RewardOutput(_overlong_penalty(options, sample.tokens))
    is_correct = _is_correct(sample.response, sample.reference)
    if function == "accuracy":
        return RewardOutput(float(is_correct))
    verdict = "correct" if is_correct else "wrong"
    shortest, longest = (options[f"cosine_{end}_len_value_{verdict}"] for end in ("min", "max"))
    progress = (1 - math.cos(math.pi * sample.tokens / options["cosine_max_len"])) / 2
    return RewardOutput(shortest + (longest - shortest) * progress)


def _overlong_penalty(options: dict[str, float], tokens: int) -> float:
    return min(0.0, (options["soft_max_length"] - tokens) / options["soft_cache_length"] - 1)


def _repeated_share(text: str, size: int) -> float:
    """Return the share of the text's word n-grams that repeat an earlier n-gram."""
    words = text.lower().split()
    ngrams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def _first_tagged(text: str) -> str | None:
    answer, closing_tag, _ = text.partition("<answer>")[2].partition("</answer>")
    return answer.strip() if closing_tag else None


def _is_correct(completion: str, solution: str) -> bool:
    """Compare the first `<answer>` of each text. A completion without one needs its answer in LaTeX."""
    with deadline.suspended():
        from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    label, answer = _first_tagged(solution), _first_tagged(completion)
    expected = parse(solution if label is None else label, extraction_mode="first_match")
    if answer is None:
        normalization = LatexNormalizationConfig(boxed="none", units=True)
        latex = LatexExtractionConfig(
            try_extract_without_anchor=False, boxed_match_priority=0, normalization_config=normalization
        )
        found = parse(completion, [latex], extraction_mode="first_match")
    else:
        found = parse(answer, extraction_mode="first_match")
    return bool(expected and verify(expected, found))
