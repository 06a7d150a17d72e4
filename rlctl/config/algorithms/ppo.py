"""The settings and rules of PPO."""

from typing import Literal

from rlctl.config.algorithms.base import REWARDED_TEMPLATE, Models
from rlctl.config.algorithms.policy_gradient import PolicyGradientSettings
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.errors import BadInput
from rlctl.fields import Positive, Share, Whole


class PpoSettings(PolicyGradientSettings):
    """PPO with GAE. The critic is initialized from the starting model."""

    type: Literal["ppo"]
    kl_in: Literal["loss", "reward"] = "reward"
    """Whether the KL term is added to the loss, or subtracted from each token's reward."""
    gamma: Share = 1.0
    """The discount factor per token."""
    gae_lambda: Share = 0.95
    """GAE's lambda."""
    value_clip: Positive = 0.5
    """The clip range of the value loss, around the critic's values from before the step."""
    critic_lr: Positive = 1e-5
    """The critic's learning rate, which is constant."""
    critic_warmup_steps: Whole = 0
    """The number of steps at the start in which only the critic is trained."""

    implementation = "rlctl.engine.algorithms.ppo:Ppo"
    takes_agent = True
    template = {"algorithm": {"critic_lr": 1e-5, "gae_lambda": 0.95, "kl_coef": 0.0}, **REWARDED_TEMPLATE}

    @property
    def models(self) -> Models:
        return super().models._replace(critic=True)

    @property
    def has_group_baseline(self) -> bool:
        return False

    def check(self, recipe: BaseRecipe) -> None:
        super().check(recipe)
        if recipe.train.steps and recipe.sft_warmup_steps + self.critic_warmup_steps >= recipe.train.steps:
            cause = "the warm-up is as long as the run, so the policy would never be trained"
            raise BadInput("algorithm.critic_warmup_steps", cause, "Lower it.")
