"""Converts verl's evaluation, checkpoint and logging flags to `[eval]`, `[checkpoint]` and `[tracking]`."""

from pathlib import PurePosixPath

from rlctl.config.schema.data import MAX_EVAL_SETS
from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import ACTOR, ROLLOUT
from rlctl.text.urls import url_scheme

_REMOTE_FOLDER = "trainer.default_hdfs_dir"


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    _evaluation(flags, recipe)
    _checkpoints(flags, recipe)
    _trackers(flags, recipe)


def _evaluation(flags: Flags, recipe: RecipeBuilder) -> None:
    group = f"{ROLLOUT}.val_kwargs"
    every = flags.integer("trainer.test_freq", -1)
    is_enabled = flags.boolean("trainer.val_before_train", True) or every > 0
    files = flags.texts("data.val_files") if is_enabled else []
    if not files:
        unused = "data.val_*", "trainer.test_freq", "trainer.val_before_train", f"{group}.*"
        flags.skip(common.NO_EVALUATION, *unused)
        return
    flags.skip(common.ALWAYS_EVALUATES_FIRST, "trainer.val_before_train")
    is_subset = flags.integer("data.val_max_samples", -1) > 0
    # verl's subset is of all files together, whereas eval.max_prompts would limit each named set.
    are_named = 1 < len(files) <= MAX_EVAL_SETS and not is_subset
    recipe.set("data.eval", _named_sets(files) if are_named else files, "data.val_files")
    recipe.set("eval.every_steps", every if every > 0 else common.UNLIMITED, "trainer.test_freq")
    recipe.copy("eval.samples_per_prompt", flags.count, f"{group}.n", 1)
    recipe.copy("eval.temperature", flags.number, f"{group}.temperature", 0.0)
    flags.skip("verl 0.9.1 reads only val_kwargs.temperature", f"{group}.do_sample")
    common.set_eval_truncation(flags, recipe, f"{group}.top_p", f"{group}.top_k", inherits=False)
    if is_subset:
        recipe.copy("eval.max_prompts", flags.integer, "data.val_max_samples")
        recipe.differs("evaluation uses a fixed subset of the rows, which is not the subset that verl uses.")


def _named_sets(files: list[str]) -> dict[str, str]:
    """Make each file a set, named after the file, or after its folder if two files have the same name."""
    paths = [PurePosixPath(file) for file in files]
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        names = [path.parent.name for path in paths]
    return common.eval_sets(names, files)


def _checkpoints(flags: Flags, recipe: RecipeBuilder) -> None:
    contents = flags.texts(f"{ACTOR}.checkpoint.save_contents")
    lacks_optimizer = bool(contents) and "optimizer" not in contents
    if url_scheme(flags.text(_REMOTE_FOLDER, "")):
        recipe.copy("checkpoint.mirror", flags.text, _REMOTE_FOLDER)
        if lacks_optimizer:
            recipe.differs("checkpoints also hold the optimizer's state, which a mirror needs.")
    elif lacks_optimizer:
        recipe.set("checkpoint.save", "weights", f"{ACTOR}.checkpoint.save_contents")
    recipe.copy("checkpoint.keep", flags.count, "trainer.max_actor_ckpt_to_keep")
    every = flags.integer("trainer.save_freq", -1)
    if every > 0:
        recipe.set("checkpoint.every_steps", every, "trainer.save_freq")
        if not recipe.get("checkpoint.keep"):
            recipe.set("checkpoint.keep_every_steps", every, why="verl keeps every checkpoint")
    flags.skip("rlctl saves anyway, so that there is a model to export", "trainer.save_freq")


def _trackers(flags: Flags, recipe: RecipeBuilder) -> None:
    """Enable only the loggers that are named, because verl's default would contact a server."""
    loggers = flags.texts("trainer.logger")
    if "wandb" in loggers:
        project = flags.text("trainer.project_name", "verl_examples")
        recipe.set("tracking.wandb_project", project, "trainer.logger", "trainer.project_name")
    if "tensorboard" in loggers:
        recipe.set("tracking.tensorboard", "tensorboard_log", "trainer.logger")
    if others := [name for name in loggers if name not in ("console", "wandb", "tensorboard")]:
        recipe.differs(f"metrics do not go to {', '.join(others)}.")
