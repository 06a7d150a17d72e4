"""Converts Miles's arguments to a recipe: the order of the steps, and the model, data and sampling keys."""

import json
from collections.abc import Sequence

from rlctl.convert import common
from rlctl.convert.builder import Conversion, RecipeBuilder
from rlctl.convert.command_line import number_or_text, split_options, trainer_arguments
from rlctl.convert.flags import Flag, Flags
from rlctl.convert.miles import algorithm, eval_and_logging, resources, training, unmapped

_NEGATABLE = ("rollout-shuffle", "gradient-checkpointing", "deterministic-mode", "fsdp-cpu-offload")


def convert(arguments: Sequence[str]) -> Conversion:
    flags = Flags("Miles")
    _read_options(trainer_arguments(arguments, flags, "train.py"), flags)
    recipe = RecipeBuilder(flags)
    # The order matters, because a step reads the keys that earlier steps have set.
    _data(flags, recipe)
    _chat_template(flags, recipe)
    _sampling(flags, recipe)
    for module in (training, eval_and_logging, algorithm, resources, unmapped):
        module.convert(flags, recipe)
    return recipe.finish()


def _read_options(words: Sequence[str], flags: Flags) -> None:
    """Add the options to `flags`. An option's last use wins."""
    for name, values in split_options(words, flags):
        if name.removeprefix("--no-") in _NEGATABLE and not values:
            flags.given[name.replace("no-", "", 1)] = Flag(False)
        elif len(values) == 1:
            flags.given[name] = Flag(number_or_text(values[0]), values[0])
        else:
            flags.given[name] = Flag(values or True)


def _data(flags: Flags, recipe: RecipeBuilder) -> None:
    common.set_run_name(flags, recipe, "--wandb-group")
    recipe.copy("seed", flags.integer, flags.first_given("--rollout-seed", "--seed"))
    for key, flag in (("model.path", "--hf-checkpoint"), ("data.train", "--prompt-data")):
        flags.require(flag)
        recipe.copy(key, flags.text, flag)
    if "@[" in flags.text("--prompt-data", ""):
        flags.refuse("--prompt-data", "rlctl trains on every row. Make a smaller file")
    recipe.copy("data.prompt_key", flags.text, "--input-key", "input")
    recipe.copy("data.answer_key", flags.text, "--label-key")
    max_tokens = flags.count("--rollout-max-prompt-len", common.UNLIMITED)
    why = "Miles has no limit" if max_tokens == common.UNLIMITED else ""
    recipe.set("data.max_prompt_tokens", max_tokens, "--rollout-max-prompt-len", why=why)
    recipe.copy("data.shuffle", flags.boolean, "--rollout-shuffle", False)
    if "--rollout-shuffle" not in flags.given:
        recipe.differs("rows keep their order. Some versions of Miles shuffle them by default.")


def _chat_template(flags: Flags, recipe: RecipeBuilder) -> None:
    switch = "--apply-chat-template"
    kwargs = "--apply-chat-template-kwargs"
    if not flags.boolean(switch, False):
        recipe.set("data.chat_template", "none", why=f"there is no {switch}")
        flags.skip("no chat template is applied", "--chat-template-path", kwargs)
        return
    flags.skip("rlctl applies the chat template by default", switch)
    recipe.copy("data.chat_template", flags.text, "--chat-template-path")
    try:
        recipe.set("data.template_kwargs", json.loads(flags.text(kwargs, "{}")) or None, kwargs)
    except (ValueError, RecursionError):
        flags.refuse(kwargs, "it takes a JSON object")


def _sampling(flags: Flags, recipe: RecipeBuilder) -> None:
    flags.require("--rollout-batch-size")
    recipe.copy("rollout.prompts_per_step", flags.count, "--rollout-batch-size", 1)
    recipe.copy("rollout.samples_per_prompt", flags.count, "--n-samples-per-prompt", 1)
    flags.require("--rollout-max-response-len", "Miles has no limit by default, and rlctl needs one")
    recipe.copy("rollout.max_response_tokens", flags.count, "--rollout-max-response-len", 1)
    recipe.copy("rollout.temperature", flags.number, "--rollout-temperature", 1.0)
    scoring = "Miles does one or the other, depending on its version."
    common.set_truncation(flags, recipe, "--rollout-top-p", "--rollout-top-k", scoring)
    recipe.set("rollout.stop", flags.texts("--rollout-stop") or None, "--rollout-stop")
