"""Converts the advantages and the losses of `grpo` and `rloo` to `[algorithm]`."""

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments import losses
from rlctl.convert.training_arguments.arguments import Arguments

_LOSS, _SCALE = "--loss_type", "--scale_rewards"
_AGGREGATIONS = losses.AGGREGATIONS | {"luspo": "sequence_sum"}
_ESTIMATORS = {"group": "grpo", "batch": "grpo_batch_std", "none": "dr_grpo"}


def convert(flags: Arguments, recipe: RecipeBuilder, command: str) -> None:
    recipe.set("algorithm.type", "grpo", why=f"trl {command}")
    (_grpo if command == "grpo" else _rloo)(flags, recipe)
    if flags.boolean("--mask_truncated_completions", False):
        recipe.set("algorithm.mask_truncated", True, "--mask_truncated_completions")


def _grpo(flags: Arguments, recipe: RecipeBuilder) -> None:
    _estimator(flags, recipe)
    loss_type = flags.choice(_LOSS, "dapo", {name: name for name in _AGGREGATIONS})
    losses.set_policy_loss(flags, recipe, loss_type)
    recipe.set("algorithm.aggregation", _AGGREGATIONS[loss_type], _LOSS)
    if beta := flags.number("--beta", 0.0):
        recipe.set("algorithm.kl_coef", beta, "--beta")
        estimator = "k3_unbiased" if flags.boolean("--use_bias_correction_kl", True) else "k3"
        recipe.set("algorithm.kl_estimator", estimator, "--use_bias_correction_kl")
    flags.skip("there is no KL term", "--use_bias_correction_kl")
    if coefficient := flags.number("--entropy_coef", 0.0):
        recipe.set("algorithm.entropy_coef", coefficient, "--entropy_coef")
        if loss_type in ("dr_grpo", "luspo"):
            flags.refuse("--entropy_coef", f"rlctl would scale the entropy as {loss_type} scales the loss")
        recipe.differs("the entropy is averaged as the loss is, and not within each micro-batch.")


def _estimator(flags: Arguments, recipe: RecipeBuilder) -> None:
    scale = flags.value(_SCALE)
    if str(scale).lower() in ("true", "false"):
        recipe.set(
            "algorithm.estimator", _ESTIMATORS["group" if flags.boolean(_SCALE, True) else "none"], _SCALE
        )
    else:
        recipe.copy_choice("algorithm.estimator", _SCALE, "group", _ESTIMATORS)
    if recipe.get("algorithm.estimator") != "dr_grpo":
        recipe.set("algorithm.std_epsilon", losses.STD_EPSILON)


def _rloo(flags: Arguments, recipe: RecipeBuilder) -> None:
    recipe.set("algorithm.estimator", "rloo", why="trl rloo")
    recipe.set("algorithm.loss", "sequence_clip", why="trl rloo")
    losses.set_clipping(flags, recipe)
    if beta := flags.number("--beta", 0.05):
        recipe.set("algorithm.kl_coef", beta, "--beta")
        recipe.set("algorithm.kl_in", "reward", why="trl rloo")
