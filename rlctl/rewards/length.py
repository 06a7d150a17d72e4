"""The `length` reward."""

from typing import Literal

from rlctl.fields import Whole
from rlctl.rewards.base import FunctionReward


class LengthReward(FunctionReward):
    """Minus the distance of the reply's length from a target, over `rollout.max_response_tokens`."""

    type: Literal["length"]
    target_tokens: Whole = 0
    """The best length."""
