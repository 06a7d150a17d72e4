"""The `length` reward."""

from typing import Literal

from rlctl.fields import Whole
from rlctl.rewards.base import FunctionReward
from rlctl.rewards.types import RewardFunction, RewardOutput


class LengthReward(FunctionReward):
    """A length penalty: `-abs(tokens - target_tokens) / rollout.max_response_tokens`."""

    type: Literal["length"]
    target_tokens: Whole = 0
    """The completion length that gets no penalty."""

    needs_token_count = True
    scale = "relative"

    def worst_value(self, max_response_tokens: int, tokens: int) -> float:
        if self.weight < 0:
            return 0.0
        longest = max(max_response_tokens, tokens)
        return -max(self.target_tokens, longest - self.target_tokens) / max_response_tokens

    def build(self, max_response_tokens: int) -> RewardFunction:
        return lambda sample: RewardOutput(-abs(sample.tokens - self.target_tokens) / max_response_tokens)
