"""How much memory a model needs, and the settings that follow. These depend on a device's total memory,
never on what is free, and are decided once per run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from rlctl.config.recipe import Recipe
from rlctl.run.plan import ModelInfo, Plan, Shape

# A larger micro-batch has little overhead left to save. Launching one of 28 layers can take the host 0.2 s,
# in which an H200 trains a 0.6B model on 24,000 tokens.
_ENOUGH_TOKENS = {"cpu": 2048, "gpu": 32768, "npu": 32768}
_SMALLEST_BUCKET_MIB = 32  # a larger tensor goes alone, so a smaller bucket would save nothing
_USABLE = 0.7  # the rest is for logits, the allocator and the error of these estimates


class MemorySettings(msgspec.Struct, frozen=True):
    micro_batch_tokens: int
    gradient_checkpointing: bool
    batch_size: int
    bucket_mib: int | None = None
    """If `rollout.bucket_mib` has been lowered."""
    format: int = 1


def value_bytes(recipe: Recipe) -> int:
    return 2 if recipe.model.dtype == "bfloat16" else 4


def copies(recipe: Recipe) -> list[str]:
    """The float32 copies of the policy's weights that the algorithm keeps. They are part of a checkpoint."""
    if has_warmup_reference(recipe):
        return [*recipe.algorithm.models.weight_copies, "reference"]
    return list(recipe.algorithm.models.weight_copies)


def has_warmup_reference(recipe: Recipe) -> bool:
    """Whether the KL reference is the model after `[priming]`.

    A live edit or a fork can turn the KL term on at any step, so the copy is always kept, in host memory.
    """
    return recipe.sft_warmup_steps > 0


def holds_reference(recipe: Recipe) -> bool:
    """As a model of its own. With LoRA, the starting model is the policy with its adapter off."""
    models = recipe.algorithm.models
    if "reference" in models.weight_copies:
        return True
    return models.reference and (has_warmup_reference(recipe) or not recipe.lora.rank)


def is_sharded(recipe: Recipe) -> bool:
    """Whether FSDP holds the weights. It also does for one rank, to fetch them from the host by the layer."""
    return recipe.algorithm.trains and (recipe.resources.ranks > 1 or "parameters" in recipe.train.offload)


def _trained_models(recipe: Recipe) -> int:
    return recipe.algorithm.trains + recipe.algorithm.models.critic


def _trained_parameters(shape: Shape, recipe: Recipe) -> int:
    return shape.adapter if recipe.lora.rank else shape.parameters


def _master_bytes(recipe: Recipe) -> int:
    return 2 if recipe.train.master_dtype == "bfloat16" else 4


def checkpoint_bytes(shape: Shape, recipe: Recipe, *, full: bool) -> int:
    """A full one has weights and two moments for each trained model, and the copies."""
    state = (_master_bytes(recipe) + 8) * _trained_models(recipe) + 4 * len(copies(recipe))
    return _trained_parameters(shape, recipe) * (state if full else _master_bytes(recipe))


class Held(NamedTuple):
    """What a trainer holds, apart from activations and the sampler's cache."""

    device: int
    """In training."""
    idle: int
    """On the device, while a server has its turn."""
    host: int


def held(shape: Shape, recipe: Recipe, scorers: Mapping[str, ModelInfo]) -> Held:
    ranks, value, master = recipe.resources.ranks, value_bytes(recipe), _master_bytes(recipe)
    models, trained, sharded = _trained_models(recipe), _trained_parameters(shape, recipe), is_sharded(recipe)
    frozen = (models * bool(recipe.lora.rank) + holds_reference(recipe)) * shape.parameters * value
    primed = trained * 4 * has_warmup_reference(recipe) // ranks
    weights = (trained * (models * master + 4 * len(copies(recipe))) + frozen) // ranks - primed
    gradients, moments = trained * models * master // ranks, trained * models * 8 // ranks

    # The rest is whole: what samples and teaches, and what the masters are cast to.
    samples = recipe.is_colocated
    wholes = ("average" in copies(recipe)) + (samples and (sharded or not models))
    beside = {
        name: scorers[name].shape.parameters * value for name in recipe.scorers if name not in recipe.pools
    }
    graders = sum(size for name, size in beside.items() if name.startswith("reward."))
    teachers = wholes * shape.parameters * value + sum(beside.values()) - graders
    if sharded:
        cast, passing = 0, shape.in_use * (value + (0 if recipe.lora.rank else value + 4))
    else:
        cast, passing = models * trained * value * (value != master), 0

    away = "parameters" in recipe.train.offload, "optimizer" in recipe.train.offload
    staying = weights * (not away[0]) + moments * (not away[1]) + cast + graders
    parks = away[0] and recipe.rollout.is_server
    merges_in_place = bool(recipe.lora.rank) and samples and not sharded
    return Held(
        device=staying + teachers + gradients * (not away[0]) + passing,
        idle=staying + teachers * (not parks),
        host=(weights + gradients) * away[0]
        + primed
        + moments * away[1]
        + teachers * parks
        + shape.parameters * value * merges_in_place,
    )


def activation_bytes(shape: Shape, recipe: Recipe, checkpointing: bool) -> int:
    """What the backward pass needs kept, per token."""
    attention = (3 * shape.heads + 4 * shape.kv_heads) * shape.head_dim
    layer = 4 * shape.hidden + attention + 4 * shape.intermediate
    if checkpointing:
        return (shape.layers * shape.hidden + 2 * layer) * value_bytes(recipe)
    logits = shape.vocabulary if recipe.resources.accelerator == "gpu" else 0
    return ((shape.layers + 1) * layer + logits) * value_bytes(recipe)


def offloaded_bytes(shape: Shape, recipe: Recipe, checkpointing: bool) -> int:
    """The part of those that `train.offload` keeps on the host: all but two layers' worth."""
    if "activations" not in recipe.train.offload:
        return 0
    two_layers = activation_bytes(msgspec.structs.replace(shape, layers=0), recipe, True)
    return max(0, activation_bytes(shape, recipe, checkpointing) - two_layers)


def cache_bytes(shape: Shape, recipe: Recipe) -> int:
    """Keys and values, per token."""
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * value_bytes(recipe)


def tune(plan: Plan, recipe: Recipe, device_bytes: int) -> MemorySettings:
    shape, train, resources = plan.model.shape, recipe.train, recipe.resources
    holding = held(shape, recipe, plan.scorers)
    if resources.accelerator == "cpu":
        device_bytes = device_bytes // recipe.workers_per_node - holding.host
    room = max(0, int(_USABLE * (device_bytes - holding.device)))
    longest = plan.longest_sequence

    checkpointing = train.gradient_checkpointing
    if checkpointing == "auto":
        unit = 2 * longest if recipe.algorithm.trains_on_pairs else longest
        needed = unit if train.micro_batch_tokens == "auto" else max(unit, train.micro_batch_tokens)
        checkpointing = needed * activation_bytes(shape, recipe, False) > room
    tokens = train.micro_batch_tokens
    if tokens == "auto":
        fitting = room // activation_bytes(shape, recipe, checkpointing)
        tokens = max(256, min(_ENOUGH_TOKENS[resources.accelerator], fitting // 256 * 256))

    batch = min(recipe.rollout.max_batch_size, max_completions(plan))
    # transformers' cache is not paged, and is copied as it grows.
    if not (plan.model.is_native or recipe.rollout.is_server):
        batch = max(1, min(batch, room // (2 * longest * cache_bytes(shape, recipe))))
    return MemorySettings(tokens, checkpointing, batch)


def max_completions(plan: Plan) -> int:
    return max(plan.completions_per_step, plan.eval_rows * plan.recipe.eval.samples_per_prompt)


def edited(tuning: MemorySettings, values: Mapping[str, Any], plan: Plan) -> MemorySettings:
    """With the live edits that bear on it."""
    tokens = values.get("train.micro_batch_tokens", "auto")
    return MemorySettings(
        tuning.micro_batch_tokens if tokens == "auto" else tokens,
        values.get("train.gradient_checkpointing", tuning.gradient_checkpointing),
        min(values.get("rollout.max_batch_size", tuning.batch_size), max_completions(plan)),
        values.get("rollout.bucket_mib"),
    )


def smaller(tuning: MemorySettings, phase: str, plan: Plan) -> dict[str, Any]:
    """The edit to try after a phase ran out of memory; none if nothing is left to lower."""
    if phase == "sampling" and tuning.batch_size > 1:
        return {"rollout.max_batch_size": tuning.batch_size // 2}
    if phase == "weight sync":
        bucket_mib = tuning.bucket_mib or plan.recipe.rollout.bucket_mib
        if bucket_mib > _SMALLEST_BUCKET_MIB:
            return {"rollout.bucket_mib": max(_SMALLEST_BUCKET_MIB, bucket_mib // 4)}
    if phase in ("training", "scoring"):
        tokens = min(tuning.micro_batch_tokens, plan.max_tokens_per_step)
        if tokens > (longest := plan.longest_sequence):  # which is never split
            return {"train.micro_batch_tokens": max(longest, tokens // 2)}
        if phase == "training" and not tuning.gradient_checkpointing:
            return {"train.gradient_checkpointing": True}
    return {}
