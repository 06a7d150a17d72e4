"""Converts a TRL command to a recipe: the order of the steps, and the model's keys."""

import math
import re
from collections.abc import Sequence

from rlctl.convert.builder import Conversion, RecipeBuilder
from rlctl.convert.training_arguments import eval_and_logging, training
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.trl import command, data, launch, policy_gradient, rewards, sampling, supervised, unmapped

_DTYPES = {name: name for name in ("float32", "bfloat16", "float16", "auto")}
_TARGETS = "--lora_target_modules"


def convert(arguments: Sequence[str]) -> Conversion:
    name, flags = command.read(arguments)
    recipe = RecipeBuilder(flags)
    # The order matters, because a step reads the keys that earlier steps have set.
    has_master_weights = launch.convert(flags, recipe)
    _lora(flags, recipe)
    _model(flags, recipe, has_master_weights=has_master_weights)
    _quantization(flags, recipe)
    data.convert(flags, recipe)
    if name in ("sft", "dpo"):
        supervised.convert(flags, recipe, name)
    else:
        sampling.convert(flags, recipe, name)
        policy_gradient.convert(flags, recipe, name)
        rewards.convert(flags, recipe)
    for module in (training, eval_and_logging, unmapped):
        module.convert(flags, recipe)
    return recipe.finish()


def _model(flags: Arguments, recipe: RecipeBuilder, *, has_master_weights: bool) -> None:
    flags.require("--model_name_or_path")
    recipe.copy("model.path", flags.text, "--model_name_or_path")
    kwargs = flags.mapping("--model_init_kwargs")
    revision = kwargs.pop("revision", flags.text("--model_revision", None))
    if revision != "main":
        recipe.set("model.revision", revision, "--model_revision", "--model_init_kwargs")
    if kwargs.pop("trust_remote_code", flags.boolean("--trust_remote_code", False)):
        recipe.set("model.trust_remote_code", True, "--trust_remote_code", "--model_init_kwargs")
    dtype_flag = flags.first_given("--dtype", "--torch_dtype")
    dtype = flags.choice(dtype_flag, "float32", _DTYPES)
    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", dtype))
    if others := kwargs.keys() - {"attn_implementation", "device_map", "use_cache", "low_cpu_mem_usage"}:
        flags.refuse("--model_init_kwargs", f"rlctl has no equivalent of {', '.join(sorted(others))}")
    has_master_weights = has_master_weights or bool(recipe.get("lora.rank"))
    if dtype == "bfloat16":
        recipe.set("model.dtype", "bfloat16", dtype_flag, "--model_init_kwargs")
        if not has_master_weights:
            why = "small updates are rounded away, as in TRL"
            recipe.set("train.master_dtype", "bfloat16", dtype_flag, "--model_init_kwargs", why=why)
    elif dtype != "float32" and not has_master_weights:
        recipe.differs("the master weights are float32, whatever dtype the model is stored or loaded in.")
    flags.skip("the master weights are float32", dtype_flag)
    if coefficient := flags.number("--router_aux_loss_coef", 0.0):
        recipe.set("train.load_balancing_coef", coefficient, "--router_aux_loss_coef")
        recipe.differs("the experts' load is balanced within each completion, and not within a micro-batch.")


def _lora(flags: Arguments, recipe: RecipeBuilder) -> None:
    if not flags.boolean("--use_peft", False):
        flags.skip("there is no --use_peft", "--lora_*", "--use_rslora", "--use_dora")
        return
    rank = flags.count("--lora_r", 16)
    recipe.set("lora.rank", rank, "--use_peft", "--lora_r")
    alpha = flags.count("--lora_alpha", 32)
    if flags.boolean("--use_rslora", False):
        scaled = alpha * math.sqrt(rank)
        recipe.set("lora.alpha", round(scaled), "--lora_alpha", "--use_rslora", why="times the rank's root")
        if not scaled.is_integer():
            recipe.differs(f"lora.alpha is rounded from {scaled:.2f}.")
    else:
        recipe.set("lora.alpha", alpha, "--lora_alpha")
    targets = flags.texts(_TARGETS)
    parameters = flags.texts("--lora_target_parameters")
    if not targets and not parameters:
        recipe.set("lora.targets", ["q_proj", "v_proj"], why="PEFT's default for Llama, Qwen and the like")
    elif targets == ["all-linear"]:
        flags.skip("rlctl adapts every linear layer by default", _TARGETS, "--lora_target_parameters")
    elif all(re.fullmatch(r"[\w.]+", target) for target in targets):
        recipe.set("lora.targets", targets + parameters, _TARGETS, "--lora_target_parameters")
    else:
        flags.refuse(_TARGETS, "rlctl takes the layers' names, and no regular expression")
    if dropout := flags.number("--lora_dropout", 0.05):
        recipe.differs(f"rlctl has no dropout, whereas TRL's lora_dropout is {dropout}.")
    flags.skip("rlctl has no dropout", "--lora_dropout")
    flags.allow_only("--use_dora", False, "rlctl has no DoRA")
    flags.allow_only("--lora_task_type", "CAUSAL_LM", "rlctl trains causal language models")
    flags.allow_only("--lora_modules_to_save", [], "under LoRA, rlctl trains only the adapter")


def _quantization(flags: Arguments, recipe: RecipeBuilder) -> None:
    if flags.boolean("--load_in_4bit", False):
        recipe.set("model.quantization", "nf4", "--load_in_4bit", "--bnb_4bit_quant_type")
        flags.allow_only("--bnb_4bit_quant_type", "nf4", "rlctl's 4-bit type is nf4")
        flags.allow_only("--load_in_8bit", False, "--load_in_4bit is set too")
    elif flags.boolean("--load_in_8bit", False):
        recipe.set("model.quantization", "int8", "--load_in_8bit")
    flags.skip("it only concerns how 4-bit weights are stored", "--bnb_4bit_*", "--use_bnb_nested_quant")
