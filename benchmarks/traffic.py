"""Counts the bytes that a trainer's GPU sends in a step, by kind of collective. Nothing here is measured.

The counts are for full fine-tuning with gradient checkpointing, and one update in a step.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.models import split_sizes
from rlctl.engine.models.architectures.base import LayerSpec
from rlctl.engine.models.architectures.parts import Attention, GatedDeltaNet, MixtureOfExperts
from rlctl.engine.models.memory_estimate import shard_ranks, value_bytes
from rlctl.run.plan import ModelShape

_GRADIENT_BYTES = 4
_PASSES = 3  # forward, the recomputation, and backward


class Sent(NamedTuple):
    """The bytes that a rank sends, on average."""

    within: float
    across: float


def total(parts: Collection[Sent]) -> Sent:
    return Sent(sum(part.within for part in parts), sum(part.across for part in parts))


def _ring(size: float, ranks: int, nodes: int) -> Sent:
    """An all-gather or reduce-scatter of `size` bytes. A ring leaves each node once."""
    sent = size * (ranks - 1) / ranks
    across = sent * nodes / ranks if nodes > 1 else 0.0
    return Sent(sent - across, across)


def _all_to_all(size: float, ranks: int, per_node: int) -> Sent:
    """An all-to-all of `size` bytes from each of so many consecutive ranks."""
    local = math.gcd(ranks, per_node)
    return Sent(size * (local - 1) / ranks, size * (ranks - local) / ranks)


def _mixer_values(mixer: Attention | GatedDeltaNet, ranks: int) -> int:
    """Return a token's values in Ulysses' two all-to-alls. Scarce key and value heads are repeated."""
    if isinstance(mixer, Attention):
        return 2 * (mixer.heads + math.lcm(mixer.kv_heads, ranks)) * mixer.head_dim
    keys = 2 * math.lcm(mixer.key_heads, ranks) * mixer.key_dim
    return keys + mixer.value_heads * (3 * mixer.value_dim + 2)


def server_traffic(recipe: Recipe, shape: ModelShape, tokens: int) -> Sent:
    """Return what a server's GPU sends for its replica's tokens: two all-reduces in each layer."""
    reduced = 2 * shape.layers * tokens * shape.hidden * value_bytes(recipe)
    return _ring(2 * reduced, recipe.rollout.tensor_parallel, 1)


def step_traffic(
    recipe: Recipe, shape: ModelShape, layers: Sequence[LayerSpec], micro_batches: int, tokens: float
) -> dict[str, Sent]:
    """`micro_batches` and `tokens` are one rank's in a step. `train.sharding` must be resolved."""
    train, per_node, value = recipe.train, recipe.resources.devices_per_node, value_bytes(recipe)
    shards, spread = shard_ranks(recipe), train.expert_parallel
    nodes, replicas = shards // per_node, recipe.resources.ranks // shards
    experts = split_sizes.all_experts(shape)

    def fsdp(bytes_per_parameter: int) -> Sent:
        size = bytes_per_parameter * micro_batches
        owners = shards // spread
        dense = _ring(size * (shape.parameters - experts), shards, nodes)
        return total([dense, _ring(size * experts / spread, owners, min(nodes, owners))])

    moes = [layer.feed_forward for layer in layers if isinstance(layer.feed_forward, MixtureOfExperts)]
    dispatched = sum(2 * moe.top_k * shape.hidden for moe in moes)
    mixed = sum(_mixer_values(layer.mixer, train.context_parallel) for layer in layers)
    per_value = _PASSES * tokens * value
    return {
        "All-gather of weights": fsdp(2 * value),  # for the forward and the backward pass
        "Reduce-scatter of gradients": fsdp(_GRADIENT_BYTES),
        "All-reduce of gradients": _ring(2 * _GRADIENT_BYTES * shape.parameters / shards, replicas, replicas),
        "All-to-all for experts": _all_to_all(per_value * dispatched, spread, per_node),
        "All-to-all for context": _all_to_all(per_value * mixed, train.context_parallel, per_node),
        "All-gather for weight sync": _ring(value * shape.parameters, shards, nodes),
    }
