"""The settings and rules of on-policy distillation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, model_validator

from rlctl.config.algorithms.base import REWARDED_TEMPLATE
from rlctl.config.algorithms.policy_gradient import (
    REPLACED_BY_PLUGIN_STEP,
    Estimator,
    KlEstimator,
    PolicyGradientSettings,
    require_groups,
)
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.errors import BadInput
from rlctl.fields import Count, Positive, Share, UnusedKeys


class DistillSettings(PolicyGradientSettings):
    """On-policy distillation: the policy generates, and moves towards a `[[teacher]]` at each token."""

    type: Literal["distill"]
    divergence: Literal["k1", "abs", "k2", "k3", "top_k_kl", "forward_kl", "reverse_kl", "jsd"] = "reverse_kl"
    """The per-token divergence. `k1`, `abs`, `k2` and `k3` use only the sampled token, `top_k_kl` the
    teacher's top tokens, and the others the full vocabulary."""
    policy_gradient: bool = False
    """Use minus the divergence as an advantage, instead of differentiating it. This needs a divergence of
    the sampled token. The default with `k1` is true."""
    top_k: Count = 32
    """For `top_k_kl`, how many of the teacher's likeliest tokens count."""
    min_logprob: Annotated[float, Field(lt=0)] = -10.0
    """For `top_k_kl`, the floor under log-probabilities."""
    jsd_alpha: Share = 0.5
    """For `jsd`, the teacher's share of the mixture. 0 means `forward_kl`, and 1 `reverse_kl`."""
    max_divergence: Positive | None = 10.0
    """The divergence is clamped to plus or minus this. Over the full vocabulary, the default is no limit."""
    task_rewards: bool = False
    """Add the policy loss of the rewards. Otherwise the rewards are only logged."""
    estimator: Estimator = "grpo"
    """The advantage estimator for `task_rewards`."""
    distill_coef: Positive = 1.0
    """The weight of the distillation loss."""

    implementation = "rlctl.engine.algorithms.distill:Distill"
    takes_agent = True
    template = {
        "algorithm": {"divergence": "reverse_kl", "task_rewards": False},
        "teacher": {"path": "HuggingFaceTB/SmolLM2-360M-Instruct"},
        **REWARDED_TEMPLATE,
    }
    reads = PolicyGradientSettings.reads | {"data.teacher_key"}
    takes_teachers = True
    evaluates_with_teachers = True

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_divergence(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if (kind := given.get("divergence", "reverse_kl")) in ("forward_kl", "reverse_kl", "jsd"):
            return {"max_divergence": None} | given
        return {"policy_gradient": kind == "k1"} | given

    @property
    def uses_policy_loss(self) -> bool:
        return self.task_rewards or self.policy_gradient

    def has_task_loss(self, recipe: BaseRecipe) -> bool:
        """Whether completions get advantages, from the rewards or from a plug-in step."""
        return self.task_rewards or bool(recipe.plugin.step)

    def needs_reward(self, recipe: BaseRecipe) -> bool:
        return self.task_rewards

    def check(self, recipe: BaseRecipe) -> None:
        if not recipe.teacher:
            raise BadInput("teacher", "this is required", 'Add [[teacher]] with path = "...".')
        super().check(recipe)
        if self.task_rewards:
            require_groups(recipe, self.estimator)
        elif self.has_kl_penalty:
            raise BadInput(
                "algorithm.kl_in",
                "no reward is trained on, so the KL term would be lost",
                'Set it to "loss", or set algorithm.task_rewards.',
            )
        self._check_divergence(recipe)
        self._check_plugin(recipe)

    def _check_plugin(self, recipe: BaseRecipe) -> None:
        if recipe.plugin.advantage and not self.task_rewards:
            cause = "no reward is trained on, so there are no advantages for it to compute"
            raise BadInput("plugin.advantage", cause, "Set algorithm.task_rewards = true, or remove the key.")
        if recipe.plugin.loss and not (self.policy_gradient or self.has_task_loss(recipe)):
            raise BadInput(
                "plugin.loss",
                "the divergence is differentiated directly, so there is no policy loss for it to replace",
                "Set algorithm.task_rewards or algorithm.policy_gradient to true, or remove the key.",
            )

    def _check_divergence(self, recipe: BaseRecipe) -> None:
        uses_sampled_token = self.divergence in get_args(KlEstimator)
        if self.divergence == "k1" and not self.policy_gradient:
            raise BadInput(
                "algorithm.policy_gradient",
                "the gradient of k1 itself ignores the teacher, so the policy would learn nothing from it",
                "Set it to true, or choose another algorithm.divergence.",
            )
        if self.policy_gradient and not uses_sampled_token:
            raise BadInput(
                "algorithm.policy_gradient",
                f"{self.divergence} ignores the sampled token, so as an advantage it is only noise",
                'Set it to false, or set algorithm.divergence = "k1".',
            )
        for place, teacher in recipe.teachers.items():
            if teacher.is_server and not uses_sampled_token and self.divergence != "top_k_kl":
                raise BadInput(
                    "algorithm.divergence",
                    f"{self.divergence} needs a teacher's whole distribution, which no server gives",
                    f'Use "k1" or "top_k_kl", or set {place}.engine = "native".',
                )

    def unused_keys(self, recipe: BaseRecipe) -> Iterator[UnusedKeys]:
        yield from super().unused_keys(recipe)
        if self.divergence != "top_k_kl":
            yield UnusedKeys("algorithm", "top_k min_logprob", 'algorithm.divergence is not "top_k_kl"')
        if self.divergence != "jsd":
            yield UnusedKeys("algorithm", "jsd_alpha", 'algorithm.divergence is not "jsd"')
        if recipe.plugin.step:
            yield UnusedKeys("algorithm", "task_rewards", REPLACED_BY_PLUGIN_STEP)
        elif not self.task_rewards:
            yield UnusedKeys("algorithm", "estimator", "algorithm.task_rewards is false")
        if not (self.uses_policy_loss or recipe.plugin.step) and recipe.train.total_updates_per_step > 1:
            yield UnusedKeys("algorithm", "loss clip_low clip_high dual_clip", "no policy loss is used")

    def notes(self, recipe: BaseRecipe) -> Iterator[str]:
        yield from super().notes(recipe)
        if recipe.reward and not recipe.plugin.step and "task_rewards" not in self.model_fields_set:
            yield "reward: it is only measured; algorithm.task_rewards = true also trains on it"
