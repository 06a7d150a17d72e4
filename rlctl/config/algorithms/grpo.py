"""The settings and rules of GRPO and its variants."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from rlctl.config.algorithms.base import REWARDED_TEMPLATE
from rlctl.config.algorithms.policy_gradient import (
    GROUP_ESTIMATORS,
    REPLACED_BY_PLUGIN_STEP,
    STD_EPSILON,
    STD_ESTIMATORS,
    Estimator,
    PolicyGradientSettings,
    require_groups,
)
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.errors import BadInput
from rlctl.fields import Positive, UnusedKeys, Whole


class GrpoSettings(PolicyGradientSettings):
    """GRPO and its variants: sample a group for each prompt, and move towards its better completions."""

    type: Literal["grpo"] = "grpo"
    estimator: Estimator = "grpo"
    """The advantage estimator."""
    std_epsilon: Positive = STD_EPSILON
    """What an estimator that compares a group adds to the standard deviation before it divides by it."""
    mask_truncated: bool = False
    """Whether a truncated completion is left out of the loss. Its reward still counts in its group."""
    resample_rounds: Annotated[int, Field(ge=0, le=1000)] = 0
    """DAPO's dynamic sampling: drop groups of equal reward, and replace them in up to this many rounds."""
    overlong_buffer_tokens: Whole = 0
    """DAPO's overlong penalty grows from 0 to 1 over this many tokens before the length limit."""

    implementation = "rlctl.engine.algorithms.grpo:Grpo"
    takes_agent = True
    template = {"algorithm": {"estimator": "grpo", "kl_coef": 0.0}, **REWARDED_TEMPLATE}

    @property
    def has_group_baseline(self) -> bool:
        return self.estimator in GROUP_ESTIMATORS

    @property
    def advantage_epsilon(self) -> float:
        return self.std_epsilon

    @property
    def masks_truncated(self) -> bool:
        return self.mask_truncated

    def unused_keys(self, recipe: BaseRecipe) -> Iterator[UnusedKeys]:
        yield from super().unused_keys(recipe)
        if self.estimator not in STD_ESTIMATORS or recipe.plugin.gives_advantages:
            yield UnusedKeys("algorithm", "std_epsilon", "no advantage is divided by a standard deviation")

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
