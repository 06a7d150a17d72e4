"""Converts the advantages and the losses of `grpo` and `rloo` to `[algorithm]`."""

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.training_arguments.training import updates_per_step

_LOSS, _LEVEL, _SCALE = "--loss_type", "--importance_sampling_level", "--scale_rewards"
_AGGREGATIONS = {
    "grpo": "sequence_mean",
    "dapo": "token_mean",
    "dr_grpo": "constant",
    "bnpo": "token_mean",
    "cispo": "token_mean",
    "luspo": "sequence_sum",
}
_ESTIMATORS = {"group": "grpo", "batch": "grpo_batch_std", "none": "dr_grpo"}
_STD_EPSILON = 1e-4


def convert(flags: Arguments, recipe: RecipeBuilder, command: str) -> None:
    recipe.set("algorithm.type", "grpo", why=f"trl {command}")
    (_grpo if command == "grpo" else _rloo)(flags, recipe)
    if flags.boolean("--mask_truncated_completions", False):
        recipe.set("algorithm.mask_truncated", True, "--mask_truncated_completions")


def _grpo(flags: Arguments, recipe: RecipeBuilder) -> None:
    _estimator(flags, recipe)
    loss_type = flags.choice(_LOSS, "dapo", {name: name for name in _AGGREGATIONS})
    loss = flags.choice(_LEVEL, "token", {"token": "clip", "sequence": "gspo"})
    if loss_type == "cispo" and loss == "gspo":
        flags.refuse(_LEVEL, "rlctl's cispo has a ratio for each token")
    recipe.set("algorithm.loss", "cispo" if loss_type == "cispo" else loss, _LOSS, _LEVEL)
    recipe.set("algorithm.aggregation", _AGGREGATIONS[loss_type], _LOSS)
    if loss_type == "bnpo":
        recipe.differs(
            "the loss is a mean over an update's tokens, whereas bnpo takes one in each micro-batch."
        )
    set_clipping(flags, recipe)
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
        recipe.set("algorithm.std_epsilon", _STD_EPSILON)


def _rloo(flags: Arguments, recipe: RecipeBuilder) -> None:
    recipe.set("algorithm.estimator", "rloo", why="trl rloo")
    recipe.set("algorithm.loss", "sequence_clip", why="trl rloo")
    set_clipping(flags, recipe)
    if beta := flags.number("--beta", 0.05):
        recipe.set("algorithm.kl_coef", beta, "--beta")
        recipe.set("algorithm.kl_in", "reward", why="trl rloo")


def set_clipping(flags: Arguments, recipe: RecipeBuilder) -> None:
    is_cispo = recipe.get("algorithm.loss") == "cispo"
    low = flags.number("--epsilon", 0.2)
    high = flags.number("--epsilon_high", 5.0 if is_cispo else low)
    if is_cispo and high < 1:
        flags.refuse("--epsilon_high", "for cispo it caps the ratio itself, and rlctl's cap is at least 1")
    if updates_per_step(recipe) == 1:
        flags.skip("with one update in a step, nothing is clipped", "--epsilon", "--epsilon_high", "--delta")
    elif is_cispo:
        recipe.set("algorithm.clip_low", 1.0, why="cispo has no lower bound")
        recipe.set("algorithm.clip_high", high - 1, "--epsilon_high", why="the cap, less 1")
        flags.skip("cispo does not read it", "--epsilon", "--delta")
    else:
        recipe.set("algorithm.clip_low", low, "--epsilon")
        recipe.set("algorithm.clip_high", high, flags.first_given("--epsilon_high", "--epsilon"))
        recipe.copy("algorithm.dual_clip", flags.number, "--delta")
        if flags.number("--delta", 1 + high) < 1 + high:
            flags.refuse("--delta", "rlctl's dual clip lies above the upper bound, 1 + epsilon_high")
