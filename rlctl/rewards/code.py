"""The `code` reward. `engine/rewards/code.py` computes it in the sandbox."""

from typing import Literal

from rlctl.rewards.base import RewardSettings


class CodeReward(RewardSettings):
    """The fraction of the row's tests that the completion's code passes in the sandbox."""

    type: Literal["code"]
    all_or_nothing: bool = False
    """Give 1 if every test passes, and 0 otherwise."""

    needs_tests = True
    gives_feedback = True
    has_trial_value = False
