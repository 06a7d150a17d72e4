"""The settings and rules of GRPO and its variants."""

from typing import Annotated, Literal

from pydantic import Field

from rlctl.config.algorithms.base import REWARDED_TEMPLATE
from rlctl.config.algorithms.policy_gradient import (
    GROUP_ESTIMATORS,
    REPLACED_BY_PLUGIN_STEP,
    Estimator,
    PolicyGradientSettings,
    require_groups,
)
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.errors import BadInput
from rlctl.fields import Whole


class GrpoSettings(PolicyGradientSettings):
    """Compares the completions to one prompt, and moves towards the better ones."""

    type: Literal["grpo"] = "grpo"
    estimator: Estimator = "grpo"
    """How rewards become advantages."""
    resample_rounds: Annotated[int, Field(ge=0, le=1000)] = 0
    """DAPO: drop groups of equal reward, and sample up to this many more rounds to replace them."""
    overlong_buffer_tokens: Whole = 0
    """DAPO: a penalty that grows from 0 to 1 over the last this many tokens that a completion may have."""

    implementation = "rlctl.engine.algorithms.grpo:Grpo"
    template = {"algorithm": {"estimator": "grpo", "kl_coef": 0.0}, **REWARDED_TEMPLATE}

    @property
    def has_group_baseline(self) -> bool:
        return self.estimator in GROUP_ESTIMATORS

    def check(self, recipe: BaseRecipe) -> None:
        super().check(recipe)
        if self.overlong_buffer_tokens > recipe.rollout.max_response_tokens:
            cause = "the buffer is longer than rollout.max_response_tokens"
            raise BadInput("algorithm.overlong_buffer_tokens", cause, "Lower it.")
        require_groups(recipe, self.estimator, resamples=self.resample_rounds > 0)
        if recipe.plugin.step and self.resample_rounds:
            raise BadInput("algorithm.resample_rounds", REPLACED_BY_PLUGIN_STEP, "Remove the key.")
        if recipe.plugin.step and self.overlong_buffer_tokens:
            raise BadInput("algorithm.overlong_buffer_tokens", REPLACED_BY_PLUGIN_STEP, "Remove the key.")
