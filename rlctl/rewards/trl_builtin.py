"""The `trl` reward, which gives the scores of the functions that TRL's commands know by name."""

from typing import Literal

from rlctl.fields import Seconds
from rlctl.rewards.base import FunctionReward, Scale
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

    @property
    def may_check_answer(self) -> bool:  # type: ignore[override]
        return self.function in ("accuracy_reward", "reasoning_accuracy_reward")

    @property
    def scale(self) -> Scale:  # type: ignore[override]
        return "relative" if self.function == "get_soft_overlong_punishment" else "pass_fail"

    def worst_value(self, max_response_tokens: int, tokens: int) -> float:
        value = super().worst_value(max_response_tokens, tokens)
        return value - 1 if self.scale == "relative" else value  # the penalty is from -1 to 0

    def build(self, max_response_tokens: int) -> RewardFunction:
        from rlctl.rewards import trl_functions
        from rlctl.rewards.user_function import UserFunction

        return UserFunction({"kwargs": {}}, getattr(trl_functions, self.function))
