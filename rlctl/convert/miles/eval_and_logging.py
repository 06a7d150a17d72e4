"""Converts Miles's evaluation, checkpoint and logging flags to `[eval]`, `[checkpoint]` and `[tracking]`."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    _evaluation(flags, recipe)
    _checkpoints(flags, recipe)
    _trackers(flags, recipe)


def _evaluation(flags: Flags, recipe: RecipeBuilder) -> None:
    names_and_files = flags.texts("--eval-prompt-data")
    if not flags.count("--eval-interval", None) or not names_and_files:
        flags.allow_only("--eval-config", None, "rlctl does not read it. Give --eval-prompt-data")
        flags.skip(
            common.NO_EVALUATION, "--eval-*", "--n-samples-per-eval-prompt", "--skip-eval-before-train"
        )
        return
    if len(names_and_files) > 1 and len(names_and_files) % 2:
        flags.refuse("--eval-prompt-data", "it takes pairs of a name and a file")
    sets = common.eval_sets(names_and_files[::2], names_and_files[1::2])
    recipe.set("data.eval", sets or names_and_files, "--eval-prompt-data")
    recipe.copy("eval.every_steps", flags.count, "--eval-interval")
    recipe.copy("eval.samples_per_prompt", flags.count, "--n-samples-per-eval-prompt", 1)
    recipe.copy("eval.temperature", flags.number, "--eval-temperature")
    if flags.integer("--eval-top-k", -1) == 1:
        recipe.set("eval.temperature", 0.0, "--eval-top-k")
        flags.skip("evaluation is greedy", "--eval-temperature")
    common.set_eval_truncation(flags, recipe, "--eval-top-p", "--eval-top-k", inherits=True)
    recipe.copy("eval.max_response_tokens", flags.count, "--eval-max-response-len")
    flags.skip(common.ALWAYS_EVALUATES_FIRST, "--skip-eval-before-train")
    for flag, key in (("--eval-input-key", "data.prompt_key"), ("--eval-label-key", "data.answer_key")):
        flags.allow_only(flag, recipe.get(key), "rlctl reads the same column in training and evaluation")


def _checkpoints(flags: Flags, recipe: RecipeBuilder) -> None:
    if flags.boolean("--no-save-optim", False):
        recipe.set("checkpoint.save", "weights", "--no-save-optim")
    recipe.copy("checkpoint.every_steps", flags.count, "--save-interval")
    every = recipe.get("checkpoint.every_steps")
    recipe.set("checkpoint.keep_every_steps", every, why="Miles keeps every checkpoint")


def _trackers(flags: Flags, recipe: RecipeBuilder) -> None:
    if flags.boolean("--use-wandb", False) and flags.text("--wandb-mode", "") != "disabled":
        project = flags.text("--wandb-project", "miles")
        recipe.set("tracking.wandb_project", project, "--use-wandb", "--wandb-project")
        recipe.copy("tracking.wandb_entity", flags.text, "--wandb-team")
        recipe.copy("tracking.wandb_url", flags.text, "--wandb-host")
        if flags.text("--wandb-mode", "") == "offline":
            recipe.set("tracking.wandb_offline", True, "--wandb-mode")
    if flags.boolean("--use-tensorboard", False):
        folder = flags.text("--tensorboard-dir", "tensorboard_log")
        recipe.set("tracking.tensorboard", folder, "--use-tensorboard", "--tensorboard-dir")
