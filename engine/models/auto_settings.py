"""Chooses the sharding, the micro-batch size and the other memory settings that a recipe leaves `auto`.

The settings depend on a device's total memory, never on what is free, and are decided once per run.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.models import memory_estimate
from rlctl.engine.models.memory_estimate import MemorySettings, activation_bytes, resident_memory
from rlctl.run.plan import ModelInfo, ModelShape, Plan

# A larger micro-batch has little overhead left to save. Launching one of 28 layers can take the host 0.2 s,
# in which an H200 trains a 0.6B model on 24,000 tokens.
_MAX_TOKENS_PER_RANK = {"cpu": 2048, "gpu": 32768, "npu": 32768}
_USABLE_FRACTION = 0.7  # the rest is for logits, the allocator and the error of these estimates
_HYBRID_BUDGET_FRACTION = 0.5
"""Hybrid sharding must leave this much of the memory that full sharding has for activations and KV cache."""
_QLORA_DEVICE_BYTES = 16 * 2**30
"""A quantised run is meant to be small, so it plans for no larger a device, unless its model needs that."""


class Workload(NamedTuple):
    """What decides a run's memory, beside its recipe."""

    shape: ModelShape
    scorers: Mapping[str, ModelInfo]
    longest_sequence: int


def choose_memory_settings(plan: Plan, recipe: Recipe, device_bytes: int) -> MemorySettings:
    """Choose the sharding, the micro-batch size, gradient checkpointing and the sampler's batch size."""
    shape = plan.model.shape
    work = Workload(shape, plan.scorers, plan.longest_sequence)
    recipe = with_sharding_chosen(work, recipe, device_bytes)
    tokens, checkpointing = choose_micro_batches(work, recipe, device_bytes)

    batch = min(recipe.rollout.max_batch_size, memory_estimate.max_completions(plan))
    # transformers' KV cache is not paged, and is copied as it grows.
    if not (plan.model.is_native or recipe.rollout.is_server):
        sequence = memory_estimate.cache_bytes(shape, recipe, work.longest_sequence)
        batch = max(1, min(batch, _budget(work, recipe, device_bytes) // (2 * sequence)))
    return MemorySettings(tokens, checkpointing, batch, hybrid_sharding=recipe.train.sharding == "hybrid")


def choose_micro_batches(work: Workload, recipe: Recipe, device_bytes: int) -> tuple[int, bool]:
    """Return the tokens of a micro-batch, and whether gradient checkpointing is on."""
    budget = _budget(work, recipe, device_bytes)
    checkpointing = _needs_checkpointing(work, recipe, budget)
    tokens = recipe.train.micro_batch_tokens
    if tokens == "auto":
        fitting = budget // _token_bytes(work, recipe, checkpointing)
        most = _MAX_TOKENS_PER_RANK[recipe.resources.accelerator] * recipe.train.context_parallel
        tokens = max(256, min(most, fitting // 256 * 256))
    return tokens, checkpointing


def with_sharding_chosen(work: Workload, recipe: Recipe, device_bytes: int) -> Recipe:
    """Return the recipe with `train.sharding` resolved to `full` or `hybrid`. One node has `full`."""

    def with_sharding(sharding: str) -> Recipe:
        return recipe.model_copy(update={"train": recipe.train.model_copy(update={"sharding": sharding})})

    full, hybrid = with_sharding("full"), with_sharding("hybrid")
    if recipe.resources.nodes == 1 or not recipe.algorithm.trains:
        return full
    if recipe.train.sharding != "auto":
        return recipe
    return hybrid if _fits_a_node(work, full, hybrid, device_bytes) else full


def _fits_a_node(work: Workload, full: Recipe, hybrid: Recipe, device_bytes: int) -> bool:
    """Return whether hybrid sharding leaves room for all that the run would do under full sharding."""
    train, rollout = hybrid.train, hybrid.rollout
    if hybrid.resources.devices_per_node % train.expert_parallel:
        return False
    if {"parameters", "optimizer"} & set(train.offload):  # each host would hold the state of all nodes
        return False
    if hybrid.generates and rollout.is_server and not rollout.devices_per_node:
        beside_server = (1 - rollout.resolved_memory_share) * device_bytes
        if resident_memory(work.shape, hybrid, work.scorers).idle > _USABLE_FRACTION * beside_server:
            return False
    full_budget = _budget(work, full, device_bytes)
    checkpointing = _needs_checkpointing(work, full, full_budget)
    needs = (
        _least_tokens(work, hybrid) * _token_bytes(work, hybrid, checkpointing),
        memory_estimate.inference_bytes(work.shape, hybrid, work.scorers, work.longest_sequence),
        _HYBRID_BUDGET_FRACTION * full_budget,
    )
    return _budget(work, hybrid, device_bytes) >= max(needs)


def _budget(work: Workload, recipe: Recipe, device_bytes: int) -> int:
    """Return the bytes that a rank plans with for activations, or for the KV cache."""
    resident = resident_memory(work.shape, recipe, work.scorers)
    if recipe.resources.accelerator == "cpu":
        device_bytes = device_bytes // recipe.workers_per_node - resident.host
    if recipe.model.is_quantized:
        sequence = work.longest_sequence * _token_bytes(work, recipe, True)
        device_bytes = min(device_bytes, max(_QLORA_DEVICE_BYTES, (resident.device + sequence) * 3 // 2))
    return max(0, int(_USABLE_FRACTION * (device_bytes - resident.device)))


def _token_bytes(work: Workload, recipe: Recipe, checkpointing: bool) -> int:
    """Return a rank's bytes for each token of a micro-batch."""
    own = activation_bytes(work.shape, recipe, checkpointing)
    if recipe.train.context_parallel == 1:
        return own
    # Every rank gets the teacher's hidden states for the whole micro-batch, and makes a copy of them.
    teachers = [info.shape.hidden for name, info in work.scorers.items() if name.startswith("teacher.")]
    return own + 2 * max(teachers, default=0) * memory_estimate.value_bytes(recipe)


def _least_tokens(work: Workload, recipe: Recipe) -> int:
    """Return the tokens of the largest micro-batch that `auto` cannot avoid."""
    unit = work.longest_sequence * (2 if recipe.algorithm.trains_on_pairs else 1)
    tokens = recipe.train.micro_batch_tokens
    return unit if tokens == "auto" else max(unit, tokens)


def _needs_checkpointing(work: Workload, recipe: Recipe, budget: int) -> bool:
    if recipe.train.gradient_checkpointing != "auto":
        return recipe.train.gradient_checkpointing
    if recipe.model.is_quantized:
        return True  # each pass dequantises every weight, so a few large micro-batches are faster
    return _least_tokens(work, recipe) * _token_bytes(work, recipe, False) > budget
