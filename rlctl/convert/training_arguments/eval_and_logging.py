"""Converts the evaluation, checkpoint and logging flags to `[eval]`, `[checkpoint]` and `[tracking]`."""

import math

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.training_arguments.training import updates_per_step

_TRACKERS = ("wandb", "tensorboard")


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    """Convert the flags. `data.eval` must be set already, if the run evaluates."""
    common.set_run_name(flags, recipe, "--run_name")
    _evaluation(flags, recipe)
    _checkpoints(flags, recipe)
    _trackers(flags, recipe)


def evaluates(flags: Arguments) -> bool:
    return _strategy(flags, "--eval_strategy") != "no"


def _strategy(flags: Arguments, name: str) -> str:
    if flags.value(name) is False:  # YAML reads a bare `no` as false
        return "no"
    return flags.choice(name, flags.defaults[name], {word: word for word in ("no", "steps", "epoch", "best")})


def _set_interval(flags: Arguments, recipe: RecipeBuilder, key: str, strategy: str, flag: str) -> None:
    """Convert an interval in optimizer updates, or below 1 a share of the run, to steps."""
    interval = flags.number(flag, float(flags.defaults.get(flag, 0)))
    steps = recipe.get("train.steps")
    if _strategy(flags, strategy) != "steps" or (interval < 1 and not steps):
        recipe.differs(f"{key} keeps its default, because it counts steps, not epochs or shares of the run.")
        flags.skip("rlctl's intervals are in steps", strategy, flag)
        return
    every = interval * steps if interval < 1 else interval / updates_per_step(recipe)
    recipe.set(key, max(1, math.ceil(every)), strategy, flag)


def _evaluation(flags: Arguments, recipe: RecipeBuilder) -> None:
    if not evaluates(flags) or not recipe.get("data.eval"):
        flags.skip(common.NO_EVALUATION, "--eval_strategy", "--eval_steps", "--eval_on_start")
        return
    has_interval = flags.number("--eval_steps", flags.defaults.get("--eval_steps"))
    flag = "--eval_steps" if has_interval else "--logging_steps"
    _set_interval(flags, recipe, "eval.every_steps", "--eval_strategy", flag)
    flags.skip(common.ALWAYS_EVALUATES_FIRST, "--eval_on_start")


def _checkpoints(flags: Arguments, recipe: RecipeBuilder) -> None:
    if flags.boolean("--save_only_model", False):
        recipe.set("checkpoint.save", "weights", "--save_only_model")
    if _strategy(flags, "--save_strategy") in ("no", "best"):
        why = "rlctl keeps its newest checkpoints, to resume from, and its best"
        flags.skip(why, "--save_strategy", "--save_steps", "--save_total_limit")
        return
    _set_interval(flags, recipe, "checkpoint.every_steps", "--save_strategy", "--save_steps")
    if (limit := flags.integer("--save_total_limit", 0)) > 0:
        recipe.set("checkpoint.keep", limit, "--save_total_limit")
    else:
        every = recipe.get("checkpoint.every_steps")
        recipe.set("checkpoint.keep_every_steps", every, why=f"{flags.tool} keeps every checkpoint")


def _trackers(flags: Arguments, recipe: RecipeBuilder) -> None:
    names = flags.texts("--report_to") or [flags.defaults["--report_to"]]
    variables = flags.environment
    if "wandb" in names and variables.get("WANDB_MODE") != "disabled":
        recipe.set("tracking.wandb_project", variables.get("WANDB_PROJECT", "huggingface"), "--report_to")
        recipe.set("tracking.wandb_entity", variables.get("WANDB_ENTITY"), "--report_to")
        recipe.set("tracking.wandb_url", variables.get("WANDB_BASE_URL"), "--report_to")
        if variables.get("WANDB_MODE") == "offline":
            recipe.set("tracking.wandb_offline", True, "--report_to")
    if "tensorboard" in names:
        folder = flags.text("--logging_dir", f"{flags.text('--output_dir', 'trainer_output')}/runs")
        recipe.set("tracking.tensorboard", folder, "--report_to", "--logging_dir")
    if others := [name for name in names if name not in (*_TRACKERS, "none")]:
        recipe.differs(f"nothing is reported to {', '.join(others)}: rlctl has {' and '.join(_TRACKERS)}.")
    flags.skip(common.RUN_KEEPS_LOGS, "--report_to")
