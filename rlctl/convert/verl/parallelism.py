"""Converts the parallel sizes of verl's training backends, and the token budget that scales with them."""

from rlctl.convert import layout
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.backend import chosen_backend
from rlctl.convert.verl.prefixes import ACTOR


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    """Each backend's function returns the flag whose size verl multiplies a GPU's token budget by."""
    backends = {"fsdp": _fsdp, "megatron": _megatron, "veomni": _veomni, "torchtitan": _torchtitan}
    factor = backends[chosen_backend(flags)](flags, recipe)
    dynamic, budget = f"{ACTOR}.use_dynamic_bsz", f"{ACTOR}.ppo_max_token_len_per_gpu"
    layout.set_token_budget(flags, recipe, dynamic, budget, factor)
    flags.skip(layout.NO_PIPELINE, "*.megatron.*pipeline_model_parallel_size", "*.pipeline_parallel_size")
    for role in ("actor_rollout_ref.ref", "critic"):
        flags.skip("it has the actor's layout", f"{role}.*_parallel_size", f"{role}.*fsdp_size")


def _fsdp(flags: Flags, recipe: RecipeBuilder) -> str:
    ulysses = f"{ACTOR}.ulysses_sequence_parallel_size"  # the older key wins where it is over 1
    if flags.count(ulysses, 1) == 1:
        ulysses = f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size"
    layout.multiply_context_parallel(flags, recipe, ulysses)
    group = f"{ACTOR}.fsdp_config.fsdp_size"
    if (size := flags.integer(group, -1)) > 0:
        layout.set_sharding(recipe, size, group)
    return ulysses


def _megatron(flags: Flags, recipe: RecipeBuilder) -> str:
    context = f"{ACTOR}.megatron.context_parallel_size"
    layout.multiply_context_parallel(flags, recipe, context, f"{ACTOR}.megatron.tensor_model_parallel_size")
    layout.copy_expert_parallel(flags, recipe, f"{ACTOR}.megatron.expert_model_parallel_size")
    return context


def _veomni(flags: Flags, recipe: RecipeBuilder) -> str:
    ulysses, group = f"{ACTOR}.veomni.ulysses_parallel_size", f"{ACTOR}.veomni.fsdp_size"
    layout.multiply_context_parallel(flags, recipe, ulysses)
    layout.copy_expert_parallel(flags, recipe, f"{ACTOR}.veomni.expert_parallel_size")
    if (size := flags.integer(group, -1)) > 0:  # VeOmni shards over the Ulysses ranks too
        layout.set_sharding(recipe, size * flags.count(ulysses, 1), group)
    return ulysses


def _torchtitan(flags: Flags, recipe: RecipeBuilder) -> str:
    tensor = f"{ACTOR}.torchtitan.tensor_parallel_size"
    layout.multiply_context_parallel(flags, recipe, f"{ACTOR}.torchtitan.context_parallel_size", tensor)
    layout.copy_expert_parallel(flags, recipe, f"{ACTOR}.torchtitan.expert_parallel_size")
    layout.copy_replicas(flags, recipe, f"{ACTOR}.torchtitan.data_parallel_replicate_size")
    return tensor
