"""Converts a TRL command to a recipe: the order of the steps, and the model's keys."""

import re
from collections.abc import Sequence

from rlctl.convert.builder import Conversion, RecipeBuilder
from rlctl.convert.training_arguments import adapters, eval_and_logging, training, variables
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.trl import command, data, launch, policy_gradient, rewards, sampling, supervised, unmapped

_DTYPES = {name: name for name in ("float32", "bfloat16", "float16", "auto")}
_TARGETS = "--lora_target_modules"


def convert(arguments: Sequence[str]) -> Conversion:
    name, flags = command.read(arguments)
    recipe = RecipeBuilder(flags)
    # The order matters, because a step reads the keys that earlier steps have set.
    started = launch.convert(flags, recipe)
    variables.convert(flags, recipe)
    _lora(flags, recipe, name)
    _model(flags, recipe, has_master_weights=started.has_master_weights)
    _quantization(flags, recipe)
    data.convert(flags, recipe)
    if name in ("sft", "dpo"):
        supervised.convert(flags, recipe, name, started.data_parallel)
    else:
        sampling.convert(flags, recipe, name, started.data_parallel)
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


def _lora(flags: Arguments, recipe: RecipeBuilder, command: str) -> None:
    if not flags.boolean("--use_peft", False):
        flags.skip("there is no --use_peft", "--lora_*", "--use_rslora", "--use_dora")
        return
    adapters.set_lora(flags, recipe, "--use_peft", "--lora_r", 16)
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
    if parameters and flags.value(_TARGETS) is None:
        recipe.differs("for some architectures, PEFT also adapts q_proj and v_proj. See lora.targets.")
    adapters.note_dropout(flags, recipe, is_applied=not flags.boolean("--disable_dropout", command == "dpo"))
    flags.allow_only("--lora_task_type", "CAUSAL_LM", "rlctl trains causal language models")
    flags.allow_only("--lora_modules_to_save", [], "under LoRA, rlctl trains only the adapter")


def _quantization(flags: Arguments, recipe: RecipeBuilder) -> None:
    nested = "--use_bnb_nested_quant"
    if flags.boolean("--load_in_4bit", False):
        flags.allow_only("--load_in_8bit", False, "--load_in_4bit is set too")
        is_double = flags.boolean(nested, False)
        adapters.set_quantization(flags, recipe, "nf4", "--load_in_4bit", is_double=is_double)
    elif flags.boolean("--load_in_8bit", False):
        adapters.set_quantization(flags, recipe, "int8", "--load_in_8bit", is_double=False)
    flags.skip("it only concerns how 4-bit weights are stored", "--bnb_4bit_*", nested)
    if recipe.get("model.quantization") and flags.boolean("--bf16", not flags.boolean("--fp16", False)):
        recipe.differs(
            "the adapter's master weights are float32, whereas TRL's QLoRA keeps them in bfloat16."
        )
