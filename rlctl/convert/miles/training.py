"""Converts Miles's run length, batch sizes, optimizer and learning-rate schedule to `[train]`."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.miles.unmapped import is_fsdp


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    length = flags.first_given("--num-rollout", "--num-epoch")
    flags.require(length, "it, or --num-epoch, is required")
    recipe.copy("train.steps" if length == "--num-rollout" else "train.epochs", flags.count, length, 1)
    _batch_sizes(flags, recipe)
    _optimizer(flags, recipe)
    _schedule(flags, recipe)


def _batch_sizes(flags: Flags, recipe: RecipeBuilder) -> None:
    size_flag = "--global-batch-size"
    updates_flag = "--num-steps-per-rollout"
    completions = recipe.get("rollout.prompts_per_step") * recipe.get("rollout.samples_per_prompt")
    batch_size = flags.count(size_flag, max(1, completions // flags.count(updates_flag, 1)))
    updates, remainder = divmod(completions, batch_size)
    is_known = flags.refused.keys().isdisjoint(("--rollout-batch-size", "--n-samples-per-prompt"))
    if is_known and (remainder or flags.count(updates_flag, updates) != updates):
        culprit = flags.first_given(size_flag, updates_flag)
        flags.refuse(culprit, f"it does not split a step's {completions} completions evenly")
    why = ""
    if size_flag not in flags.given and updates_flag not in flags.given:
        why = f"there is no {size_flag}"
        recipe.differs(f"with no {size_flag}, a step is one update. Give the flag if Miles made more.")
    recipe.set("train.updates_per_step", max(1, updates), size_flag, updates_flag, why=why)


def _optimizer(flags: Flags, recipe: RecipeBuilder) -> None:
    """Convert Adam's settings, whose defaults differ between the FSDP and Megatron backends."""
    fsdp = is_fsdp(flags)
    recipe.copy("train.lr", flags.number, "--lr", 1e-6)
    betas = [flags.number("--adam-beta1", 0.9), flags.number("--adam-beta2", 0.95 if fsdp else 0.999)]
    recipe.set("train.betas", betas, "--adam-beta1", "--adam-beta2")
    recipe.copy("train.eps", flags.number, "--adam-eps", 1e-8)
    recipe.copy("train.weight_decay", flags.number, "--weight-decay", 0.0 if fsdp else 0.01)
    recipe.copy("train.max_grad_norm", flags.number, "--clip-grad", 1.0)
    if flags.boolean("--disable-fp32-master", False):
        recipe.set("model.dtype", "bfloat16", "--disable-fp32-master")
        recipe.set("train.master_dtype", "bfloat16", "--disable-fp32-master")
    if not fsdp and recipe.get("train.weight_decay"):
        recipe.differs(common.MEGATRON_WEIGHT_DECAY)


def _schedule(flags: Flags, recipe: RecipeBuilder) -> None:
    """Convert the learning-rate schedule, which Miles counts in optimizer updates and rlctl in steps."""
    styles = {style: style for style in ("constant", "linear", "cosine")}
    recipe.copy_choice(
        "train.schedule", "--lr-decay-style", "constant" if is_fsdp(flags) else "linear", styles
    )
    decays = recipe.get("train.schedule") != "constant"
    updates = recipe.get("train.updates_per_step")
    steps = recipe.get("train.steps")
    if decays:
        recipe.copy("train.min_lr", flags.number, "--min-lr", 0.0)
    flags.skip("the learning rate is constant", "--min-lr")
    flags.allow_only("--lr-decay-iters", steps and steps * updates, "rlctl's schedule spans the whole run")
    if fraction := flags.number("--lr-warmup-fraction", None):
        if steps:
            common.set_warmup(recipe, round(fraction * steps), "--lr-warmup-fraction")
        else:
            common.set_warmup_ratio(recipe, fraction, "--lr-warmup-fraction")
        flags.skip("--lr-warmup-fraction takes precedence", "--lr-warmup-iters")
    else:
        common.set_warmup(recipe, -(-flags.integer("--lr-warmup-iters", 0) // updates), "--lr-warmup-iters")
    if updates > 1 and (decays or fraction or recipe.get("train.warmup_steps")):
        recipe.differs("the learning rate changes once a step, whereas Miles changes it at each update.")
