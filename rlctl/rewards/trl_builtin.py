"""The `trl` reward, which gives the scores of the functions that TRL's commands know by name."""

from typing import Literal

from rlctl.fields import Seconds
from rlctl.rewards.base import FunctionReward
from rlctl.rewards.types import RewardFunction

TrlFunction = Literal[
    "accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "get_soft_overlong_punishment"
]


class TrlReward(FunctionReward):
    """One of TRL's built-in reward functions, with TRL's scores. TRL need not be installed."""

    type: Literal["trl"]
    function: TrlFunction
    """The function's name. The two for accuracy read the column `solution`."""
    timeout_seconds: Seconds = 30.0
    """The deadline for scoring one completion. The reward process is killed when the deadline passes."""

    runs_user_code = True  # so that it gets the row's columns, as a function of the user's does
    may_check_answer = True

    def build(self, max_response_tokens: int) -> RewardFunction:
        from rlctl.rewards import trl_functions
        from rlctl.rewards.user_function import UserFunction

        return UserFunction({"kwargs": {}}, getattr(trl_functions, self.function))
