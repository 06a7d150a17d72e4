"""The `exact` reward."""

from typing import Literal

from rlctl.rewards.base import FunctionReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput, without_thinking


class ExactReward(FunctionReward):
    """1 if the completion, without its thinking and surrounding whitespace, is the row's answer."""

    type: Literal["exact"]
    ignore_case: bool = False
    """Treat upper and lower case alike."""

    needs_answer = True

    def build(self, max_response_tokens: int) -> RewardFunction:
        normalize = str.casefold if self.ignore_case else str

        def score(sample: RewardInput) -> RewardOutput:
            answer = normalize(without_thinking(sample).strip())
            return RewardOutput(float(answer == normalize(sample.reference)), answer=answer)

        return score
