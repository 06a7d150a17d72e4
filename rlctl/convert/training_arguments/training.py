"""Converts the seed, the run's length, the optimizer, the learning-rate schedule and the precision.

transformers counts optimizer updates. A step of rlctl has several if `train.updates_per_step` or
`train.epochs_per_step` is set, so those keys must be set first.
"""

import math

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments

_ADAMW = (
    *("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused", "adamw_apex_fused"),
    *("adamw_hf", "paged_adamw_32bit"),
)
_QUANTIZED_ADAMW = (
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "adamw_torch_8bit",
    "adamw_torch_4bit",
)
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    for step in (_seed, _length, _optimizer, _schedule, _precision, _memory):
        step(flags, recipe)


def updates_per_step(recipe: RecipeBuilder) -> int:
    return int((recipe.get("train.updates_per_step") or 1) * (recipe.get("train.epochs_per_step") or 1))


def _seed(flags: Arguments, recipe: RecipeBuilder) -> None:
    recipe.copy("seed", flags.integer, "--seed", flags.defaults["--seed"])
    flags.skip("a recipe has one seed, for the order of the rows too", "--data_seed")


def _length(flags: Arguments, recipe: RecipeBuilder) -> None:
    updates = flags.integer("--max_steps", -1)
    if updates <= 0:
        recipe.copy("train.epochs", flags.number, "--num_train_epochs", flags.defaults["--num_train_epochs"])
        return
    per_step = updates_per_step(recipe)
    steps = math.ceil(updates / per_step)
    recipe.set("train.steps", steps, "--max_steps", why=f"{per_step} updates each" if per_step > 1 else "")
    flags.skip("--max_steps takes precedence", "--num_train_epochs")
    if updates % per_step:
        recipe.differs(
            f"the last step is finished, so the run has {steps * per_step} updates, not {updates}."
        )


def _optimizer(flags: Arguments, recipe: RecipeBuilder) -> None:
    def number(name: str) -> float:
        return flags.number(name, float(flags.defaults[name]))

    recipe.set("train.lr", number("--learning_rate"), "--learning_rate")
    betas = "--adam_beta1", "--adam_beta2"
    recipe.set("train.betas", [number(name) for name in betas], *betas)
    recipe.set("train.eps", number("--adam_epsilon"), "--adam_epsilon")
    recipe.set("train.weight_decay", number("--weight_decay"), "--weight_decay")
    if recipe.get("train.weight_decay") and not recipe.get("lora.rank"):
        recipe.differs(
            "weight decay applies to all parameters, whereas transformers exempts norms and biases."
        )
    if number("--max_grad_norm") > 0:
        recipe.set("train.max_grad_norm", number("--max_grad_norm"), "--max_grad_norm")
    else:
        recipe.set("train.max_grad_norm", float(common.UNLIMITED), "--max_grad_norm", why="no clipping")
    optimizer = flags.text("--optim", "adamw_torch")
    if optimizer in _QUANTIZED_ADAMW:
        recipe.differs(f"AdamW's moments are float32, whereas {optimizer} quantizes them.")
    elif optimizer not in _ADAMW:
        flags.refuse("--optim", "rlctl's only optimizer is AdamW")
    flags.skip("rlctl's optimizer is AdamW", "--optim")


def _schedule(flags: Arguments, recipe: RecipeBuilder) -> None:
    style_flag, kwargs_flag = "--lr_scheduler_type", "--lr_scheduler_kwargs"
    recipe.copy_choice("train.schedule", style_flag, flags.defaults[style_flag], _SCHEDULES)
    style = flags.text(style_flag, flags.defaults[style_flag])
    kwargs = flags.mapping(kwargs_flag)
    if style == "cosine_with_min_lr":
        floor = kwargs.pop("min_lr", None)
        scale = 1.0
        if floor is None:
            floor, scale = kwargs.pop("min_lr_rate", None), recipe.get("train.lr")
        try:
            recipe.set("train.min_lr", float(floor) * scale, kwargs_flag)
        except (TypeError, ValueError, OverflowError):
            flags.refuse(kwargs_flag, "cosine_with_min_lr needs a number for min_lr or min_lr_rate")
    if kwargs not in ({}, {"num_cycles": 0.5}):
        flags.refuse(kwargs_flag, "rlctl's schedules decay once, and take only a minimum")
    if style == "constant":
        flags.skip("transformers' constant schedule has no warm-up", "--warmup_steps", "--warmup_ratio")
    else:
        _warmup(flags, recipe)
    warms_up = recipe.get("train.warmup_steps") or recipe.get("train.warmup_ratio")
    if warms_up or (updates_per_step(recipe) > 1 and recipe.get("train.schedule") != "constant"):
        recipe.set("train.schedule_unit", "update", why="as in transformers")


def _warmup(flags: Arguments, recipe: RecipeBuilder) -> None:
    """Convert the warm-up. Below 1, `--warmup_steps` is a ratio, like transformers 4's `--warmup_ratio`."""
    steps = flags.number("--warmup_steps", 0.0)
    ratio = flags.number("--warmup_ratio", 0.0)
    if steps >= 1:
        recipe.set("train.warmup_steps", int(steps), "--warmup_steps")
    elif steps or ratio:
        recipe.set("train.warmup_ratio", steps or ratio, "--warmup_steps" if steps else "--warmup_ratio")
    if steps:
        flags.skip("--warmup_steps takes precedence", "--warmup_ratio")


def _precision(flags: Arguments, recipe: RecipeBuilder) -> None:
    """Convert mixed precision, unless the weights' own dtype has already set `model.dtype`."""
    if flags.boolean("--use_cpu", False):
        recipe.set("resources.accelerator", "cpu", "--use_cpu")
    is_float16 = flags.boolean("--fp16", False)
    if is_float16:
        recipe.differs("rlctl computes in bfloat16 in place of float16, and so needs no loss scaling.")
    is_mixed = flags.boolean("--bf16", flags.defaults["--bf16"]) or is_float16
    if not is_mixed and not recipe.get("model.dtype"):
        recipe.set("model.dtype", "float32", "--bf16")
    if is_mixed:
        flags.skip("on a GPU, rlctl computes in bfloat16 by default", "--bf16", "--fp16")


def _memory(flags: Arguments, recipe: RecipeBuilder) -> None:
    recomputes = flags.first_given("--activation_checkpointing", "--gradient_checkpointing")
    recipe.copy("train.gradient_checkpointing", flags.boolean, recomputes)
    if flags.boolean("--full_determinism", False):
        recipe.set("train.deterministic", True, "--full_determinism")
