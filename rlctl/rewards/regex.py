"""The `regex` reward."""

import re
from typing import Literal, Self

from pydantic import model_validator

from rlctl.errors import BadInput
from rlctl.fields import Text
from rlctl.rewards.base import FunctionReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput
from rlctl.text.thinking import thinking_predicate


class RegexReward(FunctionReward):
    """1 if a regular expression matches anywhere in the completion."""

    type: Literal["regex"]
    pattern: Text
    """The expression, in Python's syntax. A dot also matches a line break."""
    match_answer: bool = False
    """Also require that the last match outside the thinking (its first group, if it has one) is the row's
    answer."""

    @property
    def needs_answer(self) -> bool:  # type: ignore[override]
        return self.match_answer

    @model_validator(mode="after")
    def _require_a_valid_pattern(self) -> Self:
        try:
            re.compile(self.pattern)
        except (re.error, OverflowError, RecursionError) as error:
            place = f"reward pattern {self.pattern!r:.80}"
            raise BadInput(place, str(error), "Use Python's syntax.") from None
        return self

    def build(self, max_response_tokens: int) -> RewardFunction:
        pattern = re.compile(self.pattern, re.DOTALL)
        group = min(1, pattern.groups)

        def score(sample: RewardInput) -> RewardOutput:
            matches = list(pattern.finditer(sample.response))
            if self.match_answer:
                is_thinking = thinking_predicate(sample.response)
                matches = [match for match in matches if not is_thinking(match.start(group))]
            if not matches:
                return RewardOutput(0.0, answer="")
            answer = (matches[-1].group(group) or "").strip()
            return RewardOutput(float(not self.match_answer or answer == sample.reference), answer=answer)

        return score
