"""Converts verl's arguments to a recipe: the order of the steps, and the model, data and sampling keys.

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
    eval_and_logging,
    resources,
    rewards,
    tools,
    training,
    unmapped,
)
from rlctl.convert.verl.hydra import read_overrides
from rlctl.convert.verl.prefixes import ACTOR, MODEL, ROLLOUT

_IS_BFLOAT16 = {"bf16": True, "bfloat16": True, "fp32": False, "float32": False}


def convert(arguments: Sequence[str]) -> Conversion:
    flags = Flags("verl")
    read_overrides(trainer_arguments(arguments, flags, "verl.trainer.main_ppo"), flags)
    recipe = RecipeBuilder(flags)
    # The order matters, because a step reads the keys that earlier steps have set.
    _model(flags, recipe)
    _data(flags, recipe)
    _sampling(flags, recipe)
    for module in (training, eval_and_logging, resources, algorithm, distillation):
        module.convert(flags, recipe)
    algorithm.dynamic_sampling(flags, recipe)
    for module in (rewards, tools, unmapped):
        module.convert(flags, recipe)
    return recipe.finish()


def _model(flags: Flags, recipe: RecipeBuilder) -> None:
    common.set_run_name(flags, recipe, "trainer.experiment_name")
    flags.require(f"{MODEL}.path")
    recipe.copy("model.path", flags.text, f"{MODEL}.path")
    trust_flags = f"{MODEL}.trust_remote_code", "data.trust_remote_code"
    if trusting := [flag for flag in trust_flags if flags.boolean(flag, False)]:
        recipe.set("model.trust_remote_code", True, *trusting)
    dtype = f"{ACTOR}.fsdp_config.model_dtype"
    if flags.choice(dtype, "fp32", _IS_BFLOAT16):
        recipe.set("model.dtype", "bfloat16", dtype)
        recipe.set("train.master_dtype", "bfloat16", dtype, why="small updates are rounded away, as in verl")
    if rank := flags.integer(f"{MODEL}.lora_rank", 0):
        recipe.set("lora.rank", rank, f"{MODEL}.lora_rank")
        recipe.copy("lora.alpha", flags.count, f"{MODEL}.lora_alpha", 16)
        targets = flags.texts(f"{MODEL}.target_modules")
        if targets not in ([], ["all-linear"]):
            recipe.set("lora.targets", targets, f"{MODEL}.target_modules")
    else:
        flags.skip("lora_rank is 0", f"{MODEL}.lora_alpha", f"{MODEL}.target_modules")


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
    common.refuse_top_p_and_top_k(flags, f"{ROLLOUT}.top_p", f"{ROLLOUT}.top_k")
    needed = recipe.get("data.max_prompt_tokens") + recipe.get("rollout.max_response_tokens")
    if flags.count(f"{ROLLOUT}.max_model_len", needed) < needed:
        why = f"below {needed} it truncates the completions of long prompts, which rlctl does not do"
        flags.refuse(f"{ROLLOUT}.max_model_len", why)
