"""Converts ms-swift's model, tuner and quantization flags to `[model]` and `[lora]`."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift import hubs
from rlctl.convert.swift.unmapped import ALL_WEIGHTS
from rlctl.convert.training_arguments import adapters
from rlctl.convert.training_arguments.arguments import Arguments

_DTYPES = {"bfloat16": "bfloat16", "float16": "bfloat16", "float32": "float32"}
_NEW_ADAPTER = ("--lora_rank", "--lora_alpha", "--target_modules", "--use_rslora", "--use_dora")
_ALL_TARGETS = "rlctl adapts linear layers by the ends of their names. Give --target_modules"
_PLAIN_LORA: tuple[tuple[str, object, str], ...] = (
    ("--target_regex", None, _ALL_TARGETS),
    ("--target_parameters", None, _ALL_TARGETS),
    ("--modules_to_save", [], "rlctl trains only the adapter"),
    ("--lora_bias", "none", "rlctl trains only the adapter"),
    ("--lorap_lr_ratio", None, "rlctl has one learning rate"),
)
_NOTHING_FROZEN: tuple[tuple[str, object, str], ...] = (
    ("--freeze_parameters", [], ALL_WEIGHTS),
    ("--freeze_parameters_regex", None, ALL_WEIGHTS),
    ("--freeze_parameters_ratio", 0, ALL_WEIGHTS),
)


def uses_lora(flags: Arguments) -> bool:
    return flags.choice(_tuner_flag(flags), "lora", {"lora": True, "full": False})


def is_version_3(flags: Arguments) -> bool:
    """Whether the flags are for ms-swift 3, which ms-swift 4 would refuse."""
    return _tuner_flag(flags) == "--train_type"


def _tuner_flag(flags: Arguments) -> str:
    return flags.first_given("--tuner_type", "--train_type")


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    starts = flags.texts("--adapters")
    if len(starts) > 1 or (starts and not uses_lora(flags)):
        flags.refuse("--adapters", "rlctl trains one adapter further. Merge the others into the model")
    if starts:
        hubs.set_model(flags, recipe, "model.path", "--adapters", starts[0])
        hubs.set_model(flags, recipe, "model.base", "--model", flags.text("--model", None))
        flags.allow_only("--model_revision", None, "with an adapter, give the base model's folder instead")
    else:
        flags.require("--model")
        hubs.set_model(flags, recipe, "model.path", "--model", flags.text("--model", None))
        hubs.set_revision(flags, recipe, "model.revision", "--model_revision")
    if flags.value("--max_model_len") is not None:
        recipe.differs("if the model has RoPE scaling, its factor is kept, and not set from --max_model_len.")
    if flags.value("--torch_dtype") is not None:
        recipe.copy_choice("model.dtype", "--torch_dtype", "bfloat16", _DTYPES)
    if flags.text("--torch_dtype", "") == "float16":
        recipe.differs("rlctl computes in bfloat16 in place of float16.")
    _quantization(flags, recipe)
    if uses_lora(flags):
        _lora(flags, recipe, is_new=not starts)
    else:
        common.check_unmapped(flags, _NOTHING_FROZEN, {})
        lora_flags = (name for name, _, _ in _PLAIN_LORA)
        flags.skip("all weights are trained", _tuner_flag(flags), "--lora_*", *_NEW_ADAPTER, *lora_flags)


def _lora(flags: Arguments, recipe: RecipeBuilder, *, is_new: bool) -> None:
    flags.skip("only full training reads it", *(name for name, _, _ in _NOTHING_FROZEN))
    if not is_new:
        flags.skip("the adapter has its own shape", *_NEW_ADAPTER, *(name for name, _, _ in _PLAIN_LORA))
        return
    adapters.set_lora(flags, recipe, _tuner_flag(flags), "--lora_rank", 8)
    targets = flags.texts("--target_modules")
    if targets in ([], ["all-linear"]):
        flags.skip("rlctl adapts every linear layer by default", "--target_modules")
    elif any(target.startswith("all-") for target in targets):
        flags.refuse("--target_modules", "rlctl takes all-linear alone, or the names of linear layers")
    else:
        recipe.set("lora.targets", targets, "--target_modules")
    common.check_unmapped(flags, _PLAIN_LORA, {})
    if str(flags.value("--init_weights")).lower() not in ("none", "true"):
        flags.refuse("--init_weights", "rlctl has only LoRA's usual initialization")


def _quantization(flags: Arguments, recipe: RecipeBuilder) -> None:
    if flags.value("--quant_method") is None:
        flags.skip("the model is not quantized", "--quant_bits", "--bnb_4bit_*")
        return
    flags.allow_only("--quant_method", "bnb", "rlctl quantizes only with bitsandbytes")
    flags.require("--quant_bits")
    quantization = flags.choice("--quant_bits", "4", {"4": "nf4", "8": "int8"})
    is_double = flags.boolean("--bnb_4bit_use_double_quant", True)
    adapters.set_quantization(
        flags, recipe, quantization, "--quant_method", "--quant_bits", is_double=is_double
    )
