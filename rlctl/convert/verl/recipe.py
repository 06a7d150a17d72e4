"""Converts verl's arguments to a recipe: the order of the steps, and the data and sampling keys.

The defaults throughout this package are those of verl 0.9.1.
"""

from collections.abc import Sequence

from rlctl.convert import common
from rlctl.convert.builder import Conversion, RecipeBuilder
from rlctl.convert.command_line import trainer_arguments
from rlctl.convert.flags import Flags
from rlctl.convert.verl import (
    algorithm,
    distillation,
    engines,
    eval_and_logging,
    model,
    optimizer,
    parallelism,
    resources,
    rewards,
    tools,
    training,
    unmapped,
)
from rlctl.convert.verl.hydra import read_overrides
from rlctl.convert.verl.prefixes import ROLLOUT


def convert(arguments: Sequence[str]) -> Conversion:
    flags = Flags("verl")
    read_overrides(trainer_arguments(arguments, flags, "verl.trainer.main_ppo"), flags)
    recipe = RecipeBuilder(flags)
    # The order matters, because a step reads the keys that earlier steps have set.
    common.set_run_name(flags, recipe, "trainer.experiment_name")
    model.convert(flags, recipe)
    _data(flags, recipe)
    _sampling(flags, recipe)
    for module in (training, optimizer, eval_and_logging, resources, parallelism, algorithm, distillation):
        module.convert(flags, recipe)
    algorithm.dynamic_sampling(flags, recipe)
    for module in (rewards, tools, engines, unmapped):
        module.convert(flags, recipe)
    return recipe.finish()


def _data(flags: Flags, recipe: RecipeBuilder) -> None:
    flags.require("data.train_files")
    recipe.set("data.train", flags.texts("data.train_files"), "data.train_files")
    recipe.copy("data.prompt_key", flags.text, "data.prompt_key", "prompt")
    recipe.copy("data.max_prompt_tokens", flags.count, "data.max_prompt_length", 512)
    limit = recipe.get("data.max_prompt_tokens")
    if flags.count(f"{ROLLOUT}.prompt_length", limit) < limit:
        flags.refuse(
            f"{ROLLOUT}.prompt_length", "it is below data.max_prompt_length, and rlctl never truncates"
        )
    if not flags.boolean("data.filter_overlong_prompts", False):
        recipe.differs(
            f"a prompt of over {limit} tokens is dropped, whereas verl keeps its end. `check` counts them."
        )
    recipe.copy("data.shuffle", flags.boolean, "data.shuffle", True)
    recipe.copy("seed", flags.integer, "data.seed")
    kwargs, names = flags.table("data.apply_chat_template_kwargs")
    recipe.set("data.template_kwargs", kwargs or None, *names)


def _sampling(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.copy("rollout.prompts_per_step", flags.count, "data.train_batch_size", 1024)
    recipe.copy("rollout.samples_per_prompt", flags.count, f"{ROLLOUT}.n", 1)
    response_length = flags.first_given(f"{ROLLOUT}.response_length", "data.max_response_length")
    recipe.copy("rollout.max_response_tokens", flags.count, response_length, 512)
    recipe.copy("rollout.temperature", flags.number, f"{ROLLOUT}.temperature", 1.0)
    scoring = "verl always uses the full distribution."
    common.set_truncation(flags, recipe, f"{ROLLOUT}.top_p", f"{ROLLOUT}.top_k", scoring)
    needed = recipe.get("data.max_prompt_tokens") + recipe.get("rollout.max_response_tokens")
    if flags.count(f"{ROLLOUT}.max_model_len", needed) < needed:
        why = f"below {needed} it truncates the completions of long prompts, which rlctl does not do"
        flags.refuse(f"{ROLLOUT}.max_model_len", why)
