"""The `environment` reward."""

from typing import Literal

from rlctl.rewards.base import RewardSettings
from rlctl.rewards.types import RewardFunction, RewardOutput


class EnvironmentReward(RewardSettings):
    """The reward from the episode's environment, plus the rewards that verl tools gave for its calls."""

    type: Literal["environment"]

    needs_episode = True
    may_check_answer = True
    has_trial_value = False
    max_value = None

    def build(self, max_response_tokens: int) -> RewardFunction:
        return lambda sample: RewardOutput(sample.earned)
