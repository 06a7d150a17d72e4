"""The `environment` reward."""

from typing import Literal

from rlctl.rewards.base import RewardSettings


class EnvironmentReward(RewardSettings):
    """What the episode's environment gives, plus what verl's tools gave for its calls."""

    type: Literal["environment"]
