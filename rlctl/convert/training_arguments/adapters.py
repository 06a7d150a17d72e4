"""Converts the settings of PEFT's LoRA and of bitsandbytes, for which TRL and ms-swift have similar flags."""

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments


def set_lora(flags: Arguments, recipe: RecipeBuilder, switch: str, rank_flag: str, rank: int) -> None:
    """Convert a new adapter's size. `switch` is the flag that turns LoRA on, and `rank` the default rank."""
    recipe.set("lora.rank", flags.count(rank_flag, rank), switch, rank_flag)
    recipe.copy("lora.alpha", flags.number, "--lora_alpha", 32)
    if flags.boolean("--use_rslora", False):
        recipe.set("lora.rslora", True, "--use_rslora")
    flags.allow_only("--use_dora", False, "rlctl has no DoRA")


def note_dropout(flags: Arguments, recipe: RecipeBuilder, *, is_applied: bool) -> None:
    if is_applied and (dropout := flags.number("--lora_dropout", 0.05)):
        recipe.differs(f"rlctl has no dropout, whereas {flags.tool}'s lora_dropout is {dropout}.")
    flags.skip("rlctl has no dropout", "--lora_dropout")


def set_quantization(
    flags: Arguments, recipe: RecipeBuilder, quantization: str, *sources: str, is_double: bool
) -> None:
    """Set `nf4` or `int8`. `is_double` says whether the other trainer quantizes nf4's scales too."""
    recipe.set("model.quantization", quantization, *sources)
    if quantization == "nf4":
        flags.allow_only("--bnb_4bit_quant_type", "nf4", "rlctl's only 4-bit type is nf4")
        if is_double:
            recipe.differs("there is no double quantization, so the weights are rounded slightly less.")
    flags.skip("rlctl chooses how the quantized weights are stored and multiplied", "--bnb_4bit_*")
