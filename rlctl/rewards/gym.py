"""The `reasoning-gym` reward. `engine/rewards/gym.py` computes it in the sandbox."""

from typing import Literal

from rlctl.rewards.base import RewardSettings


class GymReward(RewardSettings):
    """The score that the row's reasoning-gym task gives to the completion's final answer. The task's scorer
    runs in the sandbox."""

    type: Literal["reasoning-gym"]
    all_or_nothing: bool = False
    """Give 1 for the full score, and 0 for any partial credit."""
    substring_credit: bool = False
    """Keep reasoning-gym's credit for an answer that merely contains the right one, such as 0.5 for `15`
    when `5` is right."""

    needs_gym_problem = True
