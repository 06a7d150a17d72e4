"""The `code` reward."""

from typing import Literal

from rlctl.rewards.base import RewardSettings


class CodeReward(RewardSettings):
    """The share of the row's tests that the reply's code passes, in the sandbox."""

    type: Literal["code"]
    all_or_nothing: bool = False
    """Give 1 if every test passes, and else 0."""
