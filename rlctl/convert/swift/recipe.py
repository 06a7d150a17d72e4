"""Converts ms-swift's arguments to a recipe: its defaults, and the order of the steps."""

from collections.abc import Sequence

from rlctl.convert.builder import Conversion, RecipeBuilder
from rlctl.convert.swift import (
    algorithm,
    batches,
    data,
    datasets,
    launch,
    model,
    resources,
    rewards,
    unmapped,
)
from rlctl.convert.training_arguments import eval_and_logging, training, variables
from rlctl.convert.training_arguments.arguments import Arguments

_DEFAULTS = {"--lr_scheduler_type": "cosine", "--weight_decay": 0.1, "--adam_beta2": 0.95}


def convert(arguments: Sequence[str]) -> Conversion:
    flags = Arguments("ms-swift", _DEFAULTS, command="swift")
    started = launch.read(arguments, flags)
    recipe = RecipeBuilder(flags)
    variables.convert(flags, recipe)
    # The order matters, because a step reads the keys that earlier steps have set.
    model.convert(flags, recipe)
    _dependent_defaults(flags)
    for module in (datasets, data, batches, rewards, algorithm, resources):
        module.convert(flags, recipe, started)
    training.convert(flags, recipe)
    datasets.limit_run(flags, recipe, started)
    eval_and_logging.convert(flags, recipe)
    unmapped.convert(flags, recipe, started)
    return recipe.finish()


def _dependent_defaults(flags: Arguments) -> None:
    flags.defaults["--learning_rate"] = 1e-4 if model.uses_lora(flags) else 1e-5
    flags.defaults["--bf16"] = flags.value("--torch_dtype") != "float32"
    # ms-swift evaluates whenever it saves.
    saving = str(flags.value("--save_strategy"))  # YAML reads a bare `no` as false
    flags.defaults["--eval_strategy"] = {"no": "no", "False": "no", "epoch": "epoch"}.get(saving, "steps")
    flags.defaults["--eval_steps"] = flags.number("--save_steps", 500.0)
    flags.environment.setdefault("WANDB_PROJECT", "ms-swift")
