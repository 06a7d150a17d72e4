"""Converts verl's model, precision and LoRA flags to `[model]` and `[lora]`."""

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.backend import chosen_backend
from rlctl.convert.verl.prefixes import ACTOR, MODEL

_DTYPES = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp32": "float32", "float32": "float32"}
_MEGATRON_LORA = f"{MODEL}.lora"
_ADAPTER = f"{MODEL}.lora_adapter_path"
_PEFT_FLAGS = f"{MODEL}.lora_rank", f"{MODEL}.lora_alpha", f"{MODEL}.target_modules"
# Megatron's linear layers, by the names that transformers gives their parts.
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_q": ["q_proj"],
    "linear_k": ["k_proj"],
    "linear_v": ["v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc1_gate": ["gate_proj"],
    "linear_fc1_up": ["up_proj"],
    "linear_fc2": ["down_proj"],
}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    flags.require(f"{MODEL}.path")
    recipe.copy("model.path", flags.text, f"{MODEL}.path")
    trust_flags = f"{MODEL}.trust_remote_code", "data.trust_remote_code"
    if trusting := [flag for flag in trust_flags if flags.boolean(flag, False)]:
        recipe.set("model.trust_remote_code", True, *trusting)
    _precision(flags, recipe)
    flags.skip("it only chooses how the sampler gets the adapter's weights", f"{_MEGATRON_LORA}.merge")
    if chosen_backend(flags) == "megatron":
        _megatron_lora(flags, recipe)
    else:
        _peft_lora(flags, recipe)


def _precision(flags: Flags, recipe: RecipeBuilder) -> None:
    compute = flags.first_given(f"{ACTOR}.fsdp_config.mixed_precision.param_dtype", f"{ACTOR}.megatron.dtype")
    if flags.choice(compute, "bf16", _DTYPES) == "float32":
        recipe.set("model.dtype", "float32", compute)
    storage = f"{ACTOR}.fsdp_config.model_dtype"
    mixed = f"{ACTOR}.veomni.mixed_precision"
    if flags.choice(storage, "fp32", _DTYPES) == "bfloat16" or not flags.boolean(mixed, True):
        if not recipe.get("model.dtype"):
            recipe.set("model.dtype", "bfloat16", storage, mixed)
        why = "small updates are rounded away, as in verl"
        recipe.set("train.master_dtype", "bfloat16", storage, mixed, why=why)


def _peft_lora(flags: Flags, recipe: RecipeBuilder) -> None:
    rank, alpha, modules = _PEFT_FLAGS
    if flags.text(_ADAPTER, None):
        _starting_adapter(flags, recipe)
    elif flags.integer(rank, 0):
        recipe.copy("lora.rank", flags.integer, rank)
        recipe.copy("lora.alpha", flags.count, alpha, 16)
        if flags.texts(modules) not in ([], ["all-linear"]):
            recipe.set("lora.targets", flags.texts(modules), modules)
    else:
        flags.skip("lora_rank is 0", alpha, modules)
        flags.allow_only(f"{_MEGATRON_LORA}.rank", 0, f"only Megatron reads it. Give {rank}")
    flags.skip("only Megatron reads it", f"{_MEGATRON_LORA}.*")


def _starting_adapter(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.copy("model.path", flags.text, _ADAPTER)
    recipe.copy("model.base", flags.text, f"{MODEL}.path")
    flags.skip("the adapter's configuration gives it", *_PEFT_FLAGS)


def _megatron_lora(flags: Flags, recipe: RecipeBuilder) -> None:
    rank = f"{_MEGATRON_LORA}.rank"
    flags.allow_only(_ADAPTER, None, "Megatron does not read it. Leave out the choice of Megatron")
    flags.skip(f"Megatron reads {_MEGATRON_LORA} instead", *_PEFT_FLAGS)
    if not flags.integer(rank, 0):
        flags.allow_only(f"{MODEL}.lora_rank", 0, f"Megatron does not read it. Give {rank}")
        flags.skip("lora.rank is 0", f"{_MEGATRON_LORA}.*")
        return
    recipe.copy("lora.rank", flags.integer, rank)
    recipe.copy("lora.alpha", flags.count, f"{_MEGATRON_LORA}.alpha", 32)
    modules = f"{_MEGATRON_LORA}.target_modules"
    layers = flags.texts(modules) or ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
    if unknown := [layer for layer in layers if layer not in _MEGATRON_LAYERS]:
        flags.refuse(modules, f"rlctl does not know {unknown[0]!r}. Leave it out, and set lora.targets")
    targets = [target for layer in layers for target in _MEGATRON_LAYERS.get(layer, [])]
    recipe.set("lora.targets", list(dict.fromkeys(targets)), modules)
    is_fused = flags.choice(f"{_MEGATRON_LORA}.type", "lora", {"lora": True, "canonical_lora": False})
    if is_fused and {"linear_qkv", "linear_fc1"} & set(layers):
        recipe.differs("each projection has its own LoRA A, whereas Megatron's fused projections share one.")
    if flags.text(f"{_MEGATRON_LORA}.lora_A_init_method", "xavier") != "kaiming":
        recipe.differs("LoRA's A has PEFT's Kaiming initialization, and not that of lora.lora_A_init_method.")
    for name, allowed, why in (
        ("dropout", 0, "rlctl trains with no dropout"),
        ("lora_B_init_method", "zero", "LoRA's B starts at 0 in rlctl"),
        ("exclude_modules", [], "list the layers to adapt in target_modules"),
        (
            "adapter_path",
            None,
            "rlctl reads only PEFT's adapters. Convert this one, and set model.path to it",
        ),
    ):
        flags.allow_only(f"{_MEGATRON_LORA}.{name}", allowed, why)
    unused = "dropout_position", "a2a_experimental", "dtype", "freeze_*"
    flags.skip("it does not change this adapter", *(f"{_MEGATRON_LORA}.{name}" for name in unused))
