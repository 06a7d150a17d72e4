"""The rewards that an episode brings with it: `environment` and `agent`."""

from typing import Literal

from rlctl.rewards.base import RewardSettings
from rlctl.rewards.types import RewardFunction, RewardOutput


class EpisodeReward(RewardSettings):
    needs_episode = True
    may_check_answer = True
    has_trial_value = False
    max_value = None

    def build(self, max_response_tokens: int) -> RewardFunction:
        return lambda sample: RewardOutput(sample.earned)


class EnvironmentReward(EpisodeReward):
    """The reward from the episode's environment, plus the rewards that verl tools gave for its calls."""

    type: Literal["environment"]


class AgentReward(EpisodeReward):
    """The reward that the agent gives itself: its function's result, or the last line that it prints."""

    type: Literal["agent"]
