"""Estimates the memory that a run needs on each rank, and lowers its memory settings after an OOM."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.algorithms.sdpo import SdpoSettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.engine.kernels.activations import Glu
from rlctl.engine.models import split_sizes
from rlctl.engine.models.architectures.base import LayerSpec
from rlctl.engine.models.architectures.parts import Attention, GatedMLP
from rlctl.run.plan import LayerShape, ModelInfo, ModelShape, Plan

_SMALLEST_BUCKET_MIB = 32  # a larger tensor goes alone, so a smaller bucket would save nothing
MAX_CORRECTIONS_FRACTION = 1 / 8
"""The device memory for undoing the merge of a weight's LoRA update, as a fraction of the weight's own."""
_QUANTISED_BYTES = {"nf4": 1 / 2 + 4 / 64, "int8": 1.0}  # NF4 has a float32 scale for each 64 weights
_MATMUL_CACHE_FRACTION = 0.15  # of the spare memory, which `auto` micro-batches do not plan with in full


class MemorySettings(msgspec.Struct, frozen=True):
    micro_batch_tokens: int
    gradient_checkpointing: bool
    batch_size: int
    bucket_mib: int | None = None
    """The value of `rollout.bucket_mib`, if an edit has lowered it."""
    hybrid_sharding: bool = False
    """What `train.sharding` resolves to."""
    format: int = 1

    def for_one_rank(self, context_parallel: int) -> "MemorySettings":
        """Return the settings for prefill and for teachers, whose tokens no other rank shares."""
        return msgspec.structs.replace(
            self, micro_batch_tokens=-(-self.micro_batch_tokens // context_parallel)
        )


def value_bytes(recipe: Recipe) -> int:
    return 2 if recipe.model.dtype == "bfloat16" else 4


def _unquantised_bytes(shape: ModelShape, recipe: Recipe) -> int:
    return (shape.parameters - (shape.quantisable if recipe.model.is_quantized else 0)) * value_bytes(recipe)


def _quantised_bytes(shape: ModelShape, recipe: Recipe) -> int:
    """Return the bytes of a device's one copy of the quantised weights, and of a dequantised projection."""
    if not recipe.model.is_quantized:
        return 0
    largest_projection = 2 * shape.intermediate * shape.hidden * value_bytes(recipe)
    return int(shape.quantisable * _QUANTISED_BYTES[recipe.model.quantization]) + largest_projection


def policy_bytes(shape: ModelShape, recipe: Recipe) -> int:
    """Return the bytes of a policy that only samples, on one rank of a native replica or in a server."""
    if recipe.model.is_quantized:
        return _unquantised_bytes(shape, recipe) + _quantised_bytes(shape, recipe)
    return split_sizes.replica_parameters(shape, recipe.rollout) * value_bytes(recipe)


def scorer_bytes(shape: ModelShape, recipe: Recipe, name: str) -> int:
    """Return the bytes of a teacher or a reward model, on one rank of a native replica or in a server."""
    table = recipe.scorers[name]
    parameters = (
        split_sizes.replica_parameters(shape, table) if isinstance(table, Engine) else shape.parameters
    )
    return parameters * value_bytes(recipe)


def weight_copies(recipe: Recipe) -> list[str]:
    """Name the float32 copies of the policy's weights that the algorithm keeps. Checkpoints hold them."""
    if has_warmup_reference(recipe):
        return [*recipe.algorithm.models.weight_copies, "reference"]
    return list(recipe.algorithm.models.weight_copies)


def has_warmup_reference(recipe: Recipe) -> bool:
    """Return whether the KL reference is the model after the SFT warm-up.

    A live edit or a fork can turn the KL term on at any step, so the copy is always kept, in host memory.
    """
    return recipe.sft_warmup_steps > 0


def holds_reference(recipe: Recipe) -> bool:
    """Return whether the reference is a separate model, and not the policy with its LoRA adapter off."""
    models = recipe.algorithm.models
    if "reference" in models.weight_copies:
        return True
    return models.reference and (has_warmup_reference(recipe) or not recipe.lora.rank)


def is_sharded(recipe: Recipe) -> bool:
    """Return whether FSDP holds the weights. It also does on one rank, to fetch offloaded layers in turn."""
    return recipe.algorithm.trains and (recipe.resources.ranks > 1 or "parameters" in recipe.train.offload)


def shard_ranks(recipe: Recipe) -> int:
    """Return the number of ranks that share one copy of the weights. Unresolved `auto` counts as `full`."""
    resources = recipe.resources
    return resources.devices_per_node if recipe.train.sharding == "hybrid" else resources.ranks


def _merges_in_place(recipe: Recipe) -> bool:
    shares_a_module = recipe.is_colocated and not is_sharded(recipe)
    return bool(recipe.lora.rank) and shares_a_module and not recipe.model.is_quantized


def _trained_models(recipe: Recipe) -> int:
    return [recipe.algorithm.trains, recipe.algorithm.models.critic].count(True)


def _trained_parameters(shape: ModelShape, recipe: Recipe) -> int:
    return shape.adapter if recipe.lora.rank else shape.parameters


def _master_bytes(recipe: Recipe) -> int:
    return 2 if recipe.train.master_dtype == "bfloat16" else 4


def checkpoint_bytes(shape: ModelShape, recipe: Recipe, *, full: bool) -> int:
    """A full checkpoint has the weights and both Adam moments of each trained model, and the copies."""
    state = (_master_bytes(recipe) + 8) * _trained_models(recipe) + 4 * len(weight_copies(recipe))
    return _trained_parameters(shape, recipe) * (state if full else _master_bytes(recipe))


class ResidentMemory(NamedTuple):
    """What a trainer rank holds, apart from activations and the KV cache."""

    device: int
    """The bytes on the device during training."""
    idle: int
    """The bytes on the device while a colocated server samples."""
    host: int


def resident_memory(shape: ModelShape, recipe: Recipe, scorers: Mapping[str, ModelInfo]) -> ResidentMemory:
    ranks, sharded = shard_ranks(recipe), is_sharded(recipe)
    value, master = value_bytes(recipe), _master_bytes(recipe)
    models, trained = _trained_models(recipe), _trained_parameters(shape, recipe)
    model_bytes = _unquantised_bytes(shape, recipe)

    # The ranks shard these.
    frozen = models * model_bytes if recipe.lora.rank else 0
    if holds_reference(recipe):
        frozen += model_bytes
    warmup_reference = trained * 4 // ranks if has_warmup_reference(recipe) else 0
    weights = (
        trained * (models * master + 4 * len(weight_copies(recipe))) + frozen
    ) // ranks - warmup_reference
    gradients = trained * models * master // ranks
    moments = trained * models * 8 // ranks

    # FSDP does not shard these: the models that sample, teach or give rewards, and the compute copies.
    reward_models = inference_models = 0
    for name in recipe.scorers.keys() - recipe.pools.keys():
        if name.startswith("reward."):
            reward_models += scorer_bytes(scorers[name].shape, recipe, name)
        else:
            inference_models += scorer_bytes(scorers[name].shape, recipe, name)
    if "average" in weight_copies(recipe):
        inference_models += model_bytes
    if recipe.is_colocated and (sharded or not models):
        inference_models += policy_bytes(shape, recipe) - _quantised_bytes(shape, recipe)
    compute_copies = models * trained * value if not sharded and value != master else 0
    gathered = split_sizes.gathered_parameters(shape, recipe.train.expert_parallel)
    all_gathered = gathered * (value if recipe.lora.rank else 2 * value + 4) if sharded else 0
    # One layer's experts exist once more in training: merged with LoRA, or else as their gradient.
    experts = split_sizes.layer_experts(shape) * value // recipe.train.expert_parallel if models else 0

    # Offloading moves some of all that to the host.
    device = compute_copies + reward_models + _quantised_bytes(shape, recipe)
    host = warmup_reference
    offloads_parameters = "parameters" in recipe.train.offload
    if offloads_parameters:
        host += weights + gradients
    else:
        device += weights
    if "optimizer" in recipe.train.offload:
        host += moments
    else:
        device += moments
    if _merges_in_place(recipe):
        host += model_bytes  # the base weights, once the merged update is too large to subtract
    if ranks < recipe.resources.ranks:  # until the all-reduce across nodes, the sums are float32
        gradients = trained * models * 4 // ranks
    parked = inference_models if offloads_parameters and recipe.rollout.is_server else 0
    return ResidentMemory(
        device=device + inference_models + all_gathered + experts + (0 if offloads_parameters else gradients),
        idle=device + inference_models - parked,
        host=host + parked,
    )


def _layer_shapes(shape: ModelShape) -> tuple[LayerShape, ...]:
    """Return a model's kinds of layer. Without a native architecture, its layers count as Llama's."""
    if shape.layer_shapes:
        return shape.layer_shapes
    attention = Attention(shape.heads, shape.kv_heads, shape.head_dim, scale=1.0, rope=None)
    llama = LayerSpec(attention, GatedMLP(shape.intermediate, Glu())).shape(shape.hidden)
    return (msgspec.structs.replace(llama, count=shape.layers),)


def _saved_values(layer: LayerShape, recipe: Recipe) -> int:
    runs_triton = recipe.resources.accelerator == "gpu" and recipe.model.dtype == "bfloat16"
    saves_rows = not runs_triton or recipe.train.expert_parallel > 1  # the rows that other ranks have sent
    return layer.activations + (layer.expert_rows if saves_rows else 0)


def working_bytes(shape: ModelShape, recipe: Recipe) -> int:
    """Return the bytes per token of the largest layer's backward pass, with that layer's activations."""
    values = max(_saved_values(layer, recipe) + layer.transient for layer in _layer_shapes(shape))
    return values * value_bytes(recipe)


def _saved_logits(shape: ModelShape, recipe: Recipe) -> int:
    """Return the logits per token that a GPU saves. A teacher shares the student's tokenizer and dtype."""
    if recipe.resources.accelerator != "gpu":
        return 0
    match recipe.algorithm:
        case DistillSettings(divergence="forward_kl" | "reverse_kl" | "jsd") | SdpoSettings(top_k=0):
            return 2 * shape.vocabulary
    return shape.vocabulary


def activation_bytes(shape: ModelShape, recipe: Recipe, checkpointing: bool) -> int:
    """Estimate a rank's peak bytes of activations in training, per token of its micro-batch."""
    return -(-_unsplit_activation_bytes(shape, recipe, checkpointing) // recipe.train.context_parallel)


def _unsplit_activation_bytes(shape: ModelShape, recipe: Recipe, checkpointing: bool) -> int:
    layers = _layer_shapes(shape)
    router_logits = sum(4 * layer.experts * layer.count for layer in layers)
    balancing = 2 * router_logits if recipe.train.load_balancing_coef else 0
    if checkpointing:
        kept = shape.layers * shape.hidden * value_bytes(recipe) + router_logits + balancing
        return kept + working_bytes(shape, recipe)
    saved = sum(_saved_values(layer, recipe) * layer.count for layer in layers)
    logits = _saved_logits(shape, recipe)
    return (saved + max(layer.transient for layer in layers) + logits) * value_bytes(recipe) + balancing


def offloaded_bytes(shape: ModelShape, recipe: Recipe, checkpointing: bool) -> int:
    """Estimate the activation bytes per token that `train.offload` moves to the host."""
    if "activations" not in recipe.train.offload:
        return 0
    saved = _unsplit_activation_bytes(shape, recipe, checkpointing) - working_bytes(shape, recipe)
    return max(0, saved) // recipe.train.context_parallel


def merging_bytes(shape: ModelShape, recipe: Recipe) -> int:
    """Return the most device memory that merging a LoRA adapter for sampling, and undoing that, can take."""
    if not _merges_in_place(recipe):
        return 0
    corrections = int(MAX_CORRECTIONS_FRACTION * shape.parameters)
    return (corrections + shape.adapter + 2 * split_sizes.layer_experts(shape)) * value_bytes(recipe)


def cache_bytes(shape: ModelShape, recipe: Recipe, tokens: int) -> int:
    """Return the most that one sequence takes of the cache: keys and values, and any recurrent state.

    A sliding window saves nothing here, since one long turn of an episode is cached whole for a moment.
    """
    # Beside the float32 state, Triton's kernels keep a bfloat16 copy and the latest tokens.
    state_bytes = 7 if recipe.resources.accelerator == "gpu" else 4
    layers = _layer_shapes(shape)
    values = sum(layer.count * (tokens * layer.kv_cache + layer.conv_state) for layer in layers)
    state = sum(layer.count * layer.recurrent_state for layer in layers)
    return values * value_bytes(recipe) + state * state_bytes


def stage_cache_bytes(shape: ModelShape, recipe: Recipe, engine: Engine, tokens: int) -> int:
    """Return the part of a sequence's cache that is on one rank of a native replica, or in a server."""
    return int(cache_bytes(shape, recipe, tokens) * split_sizes.stage_fraction(shape, engine))


def inference_bytes(shape: ModelShape, recipe: Recipe, scorers: Mapping[str, ModelInfo], tokens: int) -> int:
    """Return what a trainer rank needs, beside the weights, to sample a sequence or run a teacher over it.

    A teacher's forward pass is not split by context parallelism.
    """
    cache = stage_cache_bytes(shape, recipe, recipe.rollout, tokens) if recipe.is_colocated else 0
    teachers = [scorers[name].shape for name in recipe.teachers.keys() - recipe.pools.keys()]
    values = max((layer.activations for teacher in teachers for layer in _layer_shapes(teacher)), default=0)
    return max(cache + merging_bytes(shape, recipe), tokens * values * value_bytes(recipe))


def server_token_bytes(shape: ModelShape, recipe: Recipe) -> int:
    """Return a server's bytes of cache per token. A server may size every layer as an attention layer."""
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * value_bytes(recipe)


def matmul_cache_rows(plan: Plan, sizes: Sequence[tuple[int, int]], device_bytes: int) -> int:
    """Return the rows of a CPU's matmul caches, or 0 if a step's rows do not fit.

    `sizes` are the input and output features of the cached matmuls, each of which may also keep a packed
    copy of its weight. Up to twice a step's rows leave room for rejected draft tokens.
    """
    recipe = plan.recipe
    resident = resident_memory(plan.model.shape, recipe, plan.scorers)
    spare = device_bytes // recipe.workers_per_node - resident.host - resident.device
    values = int(_MATMUL_CACHE_FRACTION * spare) // value_bytes(recipe)
    values -= sum(inputs * outputs for inputs, outputs in sizes)
    fitting = values // max(1, sum(inputs + outputs for inputs, outputs in sizes))
    prompts = recipe.rollout.prompts_per_step * plan.longest_prompt_tokens
    needed = prompts + plan.completions_per_step * recipe.rollout.max_response_tokens
    return min(fitting, 2 * needed) if needed <= fitting else 0


def max_completions(plan: Plan) -> int:
    return max(plan.completions_per_step, plan.eval_rows * plan.recipe.eval.samples_per_prompt)


def most_frugal(choices: Sequence[MemorySettings]) -> MemorySettings:
    """Return the settings that need the least memory, among those that ranks chose for their own devices."""
    return min(
        choices,
        key=lambda one: (
            one.hybrid_sharding,
            not one.gradient_checkpointing,
            one.micro_batch_tokens,
            one.batch_size,
        ),
    )


def apply_edits(settings: MemorySettings, values: Mapping[str, Any], plan: Plan) -> MemorySettings:
    """Apply live edits to the memory settings."""
    tokens = values.get("train.micro_batch_tokens", "auto")
    return MemorySettings(
        settings.micro_batch_tokens if tokens == "auto" else tokens,
        values.get("train.gradient_checkpointing", settings.gradient_checkpointing),
        min(values.get("rollout.max_batch_size", settings.batch_size), max_completions(plan)),
        values.get("rollout.bucket_mib"),
        settings.hybrid_sharding,
    )


def edit_after_oom(settings: MemorySettings, phase: str, plan: Plan) -> dict[str, Any]:
    """Return the edit to try after an OOM in `phase`. It is empty if nothing is left to lower."""
    if phase == "sampling" and settings.batch_size > 1:
        return {"rollout.max_batch_size": settings.batch_size // 2}
    if phase == "weight sync":
        bucket_mib = settings.bucket_mib or plan.recipe.rollout.bucket_mib
        if bucket_mib > _SMALLEST_BUCKET_MIB:
            return {"rollout.bucket_mib": max(_SMALLEST_BUCKET_MIB, bucket_mib // 4)}
    if phase in ("training", "scoring"):
        tokens = min(settings.micro_batch_tokens, plan.max_tokens_per_step)
        if tokens > plan.longest_sequence:  # a sequence is never split
            return {"train.micro_batch_tokens": max(plan.longest_sequence, tokens // 2)}
        if phase == "training" and not settings.gradient_checkpointing:
            return {"train.gradient_checkpointing": True}
    return {}
