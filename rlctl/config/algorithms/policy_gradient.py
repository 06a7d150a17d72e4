"""The settings and rules that all policy-gradient algorithms share."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from rlctl.config.algorithms.base import (
    DATASET_KEYS,
    ON_POLICY_KEYS,
    AlgorithmSettings,
    Models,
)
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.errors import BadInput
from rlctl.fields import NonNegative, Positive, UnusedKeys

Estimator = Literal[
    "grpo", "grpo_batch_std", "dr_grpo", "rloo", "reinforce", "reinforce++", "reinforce++_baseline"
]

Aggregation = Literal["token_mean", "sequence_mean", "sequence_sum", "constant"]

KlEstimator = Literal["k1", "abs", "k2", "k3", "k3_unbiased"]

STD_ESTIMATORS = ("grpo", "grpo_batch_std", "reinforce++_baseline")
GROUP_ESTIMATORS = (*STD_ESTIMATORS, "dr_grpo", "rloo")
STD_EPSILON = 1e-6
ONE_UPDATE = "with one update per step the ratio is always 1"
REPLACED_BY_PLUGIN_STEP = "plugin.step does its own sampling, and sets the advantages"


class PolicyGradientSettings(AlgorithmSettings):
    """The keys of the policy loss."""

    loss: Literal["clip", "sequence_clip", "gspo", "cispo"] = "clip"
    """The surrogate loss: PPO's clipped objective for each token or for the whole completion, GSPO or
    CISPO."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The importance ratio is clipped below at `1 - clip_low`. With `gspo` the default is 0.0003."""
    clip_high: NonNegative = 0.2
    """The importance ratio is clipped above at `1 + clip_high`. With `gspo` the default is 0.0004."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Dual-clip PPO: the cap on the importance ratio where the advantage is negative."""
    aggregation: Aggregation = "token_mean"
    """How token losses are aggregated. The default is `sequence_mean` with `gspo` and `sequence_clip`, and
    `constant` with `dr_grpo`."""
    kl_coef: NonNegative = 0.0
    """The coefficient of the KL divergence from the reference model, which is the starting model."""
    kl_estimator: KlEstimator = "k3"
    """How the KL divergence is estimated from the sampled tokens."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL term is added to the loss, or subtracted from each token's reward. With `reward`, the
    default estimator is `k1`."""
    entropy_coef: NonNegative = 0.0
    """The coefficient of the entropy bonus."""
    correction: Literal["auto", "none", "truncate", "mask"] = "auto"
    """Importance sampling by the trainer's probability over the sampler's. `truncate` caps the weight, and
    `mask` zeroes it outside a band. `auto` is `truncate` for each token on which the two differ by more than
    float32's rounding."""
    correction_level: Literal["token", "sequence"] = "token"
    """Whether the importance weight is computed per token or per completion."""
    correction_low: NonNegative = 0.5
    """The lower end of the band, for `mask`."""
    correction_high: Positive = 2.0
    """The cap for `auto` and `truncate`, and the upper end of the band for `mask`."""

    reads = ON_POLICY_KEYS | DATASET_KEYS | {"priming", "rollout.max_staleness_steps"}
    editable_keys: ClassVar[tuple[str, ...]] = (
        "kl_coef",
        "entropy_coef",
        "clip_low",
        "clip_high",
        "dual_clip",
    )
    takes_plugins = True

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_variant(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("kl_in", cls.model_fields["kl_in"].default) == "reward":
            given = {"kl_estimator": "k1"} | given
        if given.get("loss") == "gspo":
            return {"clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "sequence_mean"} | given
        if given.get("loss") == "sequence_clip":
            return {"aggregation": "sequence_mean"} | given
        return {"aggregation": "constant"} | given if given.get("estimator") == "dr_grpo" else given

    @property
    def models(self) -> Models:
        return Models(reference=self.kl_coef > 0)

    @property
    def has_kl_loss(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "loss"

    @property
    def has_kl_penalty(self) -> bool:
        """Whether the KL term is subtracted from the rewards."""
        return self.kl_coef > 0 and self.kl_in == "reward"

    @property
    def has_group_baseline(self) -> bool:
        """Whether advantages compare the completions of a group."""
        return True

    @property
    def advantage_epsilon(self) -> float:
        return STD_EPSILON

    @property
    def masks_truncated(self) -> bool:
        return False

    @property
    def uses_policy_loss(self) -> bool:
        return True

    def check(self, recipe: BaseRecipe) -> None:
        if self.correction == "mask" and not self.correction_low <= 1 <= self.correction_high:
            raise BadInput(
                "algorithm.correction_low",
                "the band leaves out 1, so every on-policy token would be masked",
                "Keep correction_low at most 1, and correction_high at least 1.",
            )
        if recipe.rollout.max_staleness_steps and self.correction == "none" and self.uses_policy_loss:
            raise BadInput(
                "algorithm.correction",
                "completions from older weights would be trained on as if they were on-policy",
                "Remove the key, or set rollout.max_staleness_steps to 0.",
            )
        rollout = recipe.rollout
        if self.uses_policy_loss and (rollout.top_k == 1 or rollout.min_p == 1):
            raise BadInput(
                "rollout.top_k" if rollout.top_k == 1 else "rollout.min_p",
                "only the likeliest token would be sampled, so the policy gradient would be 0",
                "Remove the key. For greedy evaluation, set eval.temperature = 0.",
            )
        if recipe.plugin.step and self.has_kl_penalty:
            raise BadInput("algorithm.kl_in", REPLACED_BY_PLUGIN_STEP, 'Set it to "loss".')

    def unused_keys(self, recipe: BaseRecipe) -> Iterator[UnusedKeys]:
        if recipe.train.total_updates_per_step == 1:
            yield UnusedKeys("algorithm", "clip_low clip_high dual_clip", ONE_UPDATE)
        if not self.kl_coef:
            is_default_estimator = self.kl_in == "reward" and self.kl_estimator == "k1"
            keys = "kl_in" if is_default_estimator else "kl_estimator kl_in"
            yield UnusedKeys("algorithm", keys, "algorithm.kl_coef is 0")
        if self.loss == "cispo":
            yield UnusedKeys("algorithm", "dual_clip", "the cispo loss has no dual clip")
        if self.correction == "none":
            yield UnusedKeys(
                "algorithm", "correction_level correction_high", 'algorithm.correction is "none"'
            )
        if self.correction != "mask":
            yield UnusedKeys("algorithm", "correction_low", 'algorithm.correction is not "mask"')
        if recipe.plugin.gives_advantages:
            yield UnusedKeys("algorithm", "estimator", "the plug-in gives the advantages")
        if recipe.plugin.loss:
            yield UnusedKeys("algorithm", "loss clip_low clip_high dual_clip", "the plug-in gives the loss")

    def notes(self, recipe: BaseRecipe) -> Iterator[str]:
        if self.has_kl_loss and self.kl_estimator == "k1":
            yield "algorithm.kl_estimator: k1's gradient ignores the reference; k2 and k3 pull towards it"


def require_groups(recipe: BaseRecipe, estimator: Estimator, *, resamples: bool = False) -> None:
    """Refuse one sample per prompt if advantages, or DAPO's filter, compare the completions of a group."""
    compares = estimator in GROUP_ESTIMATORS and not recipe.plugin.gives_advantages
    if recipe.rollout.samples_per_prompt == 1 and (compares or resamples):
        raise BadInput(
            "rollout.samples_per_prompt",
            "with one sample per prompt a group has nothing to compare, so every advantage would be 0",
            'Sample 2 or more, or use algorithm.estimator = "reinforce++" without resample_rounds.',
        )
