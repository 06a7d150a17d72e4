"""Converts the settings of the GRPO and DPO losses that ms-swift inherits from TRL."""

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.training_arguments.training import updates_per_step

STD_EPSILON = 1e-4
AGGREGATIONS = {
    "grpo": "sequence_mean",
    "dapo": "token_mean",
    "dr_grpo": "constant",
    "bnpo": "token_mean",
    "cispo": "token_mean",
}
"""rlctl's aggregation for each `--loss_type`."""
MICRO_BATCH_MEAN = "the loss is a mean over an update's tokens, and not over each micro-batch's."
_LOSS, _LEVEL = "--loss_type", "--importance_sampling_level"


def set_policy_loss(flags: Arguments, recipe: RecipeBuilder, loss_type: str) -> None:
    """Convert the importance ratio and its clipping."""
    loss = flags.choice(_LEVEL, "token", {"token": "clip", "sequence": "gspo", "sequence_token": "gspo"})
    if loss_type == "cispo" and loss == "gspo":
        flags.refuse(_LEVEL, "rlctl's cispo has a ratio for each token")
    recipe.set("algorithm.loss", "cispo" if loss_type == "cispo" else loss, _LOSS, _LEVEL)
    if loss_type == "bnpo":
        recipe.differs(MICRO_BATCH_MEAN)
    set_clipping(flags, recipe)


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


def set_dpo_loss(flags: Arguments, recipe: RecipeBuilder) -> None:
    recipe.copy("algorithm.beta", flags.number, "--beta", 0.1)
    if flags.texts(_LOSS) not in ([], ["sigmoid"]):
        flags.refuse(_LOSS, "rlctl's DPO has only the sigmoid loss")
    if flags.numbers("--loss_weights") not in ([], [1.0]):
        flags.refuse("--loss_weights", "rlctl's DPO has one loss, with the weight 1")
    flags.allow_only("--ld_alpha", 1, "rlctl's DPO weights all tokens equally")
