"""Sums up what a run needs of each kind of memory.

The estimates are the least that a run needs: weights and state, and the longest sequence on its own.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.engine.models import memory_estimate
from rlctl.run.plan import ModelInfo
from rlctl.system.resources import Memory


class Need(NamedTuple):
    """The bytes that a run needs of one kind of memory. `available` is 0 if it is unknown."""

    memory: str
    purpose: str
    needed: int
    available: int

    @property
    def short(self) -> int:
        return max(0, self.needed - self.available) if self.available else 0


def memory_needed(
    recipe: Recipe, model: ModelInfo, scorers: Mapping[str, ModelInfo], sequence: int
) -> dict[str, int]:
    """Return the bytes per device for `trainer` and each pool, and per `host` if anything is moved to it."""
    shape = model.shape
    resident = memory_estimate.resident_memory(shape, recipe, scorers)
    recomputes = recipe.train.gradient_checkpointing is not False
    activations = 0
    if recipe.algorithm.trains:
        activations = sequence * memory_estimate.activation_bytes(shape, recipe, recomputes)
    offloaded = sequence * memory_estimate.offloaded_bytes(shape, recipe, recomputes)
    inference = memory_estimate.inference_bytes(shape, recipe, scorers, sequence)
    needs = {"trainer": resident.device + max(activations - offloaded, inference)}
    asleep = 0  # a colocated server's weights, for each trainer whose device the server leaves
    for name, pool in recipe.pools.items():
        if name == "policy":
            pool_shape, weights = shape, memory_estimate.policy_bytes(shape, recipe)
        else:
            pool_shape = scorers[name].shape
            weights = memory_estimate.scorer_bytes(pool_shape, recipe, name)
        if isinstance(pool, Engine):
            kv_cache = memory_estimate.stage_cache_bytes(pool_shape, recipe, pool, sequence)
            needs[_table(name)] = (weights + kv_cache) // pool.devices_per_worker
            if not pool.devices_per_node and recipe.resources.accelerator != "cpu":
                asleep += weights // pool.devices_per_worker
        else:
            needs[name] = weights + memory_estimate.cache_bytes(pool_shape, recipe, sequence)
    if host := (resident.host + offloaded + asleep) * recipe.resources.devices_per_node:
        needs["host"] = host
    return needs


def _table(pool: str) -> str:
    return "rollout" if pool == "policy" else pool


def needs_on(
    node: Memory, recipe: Recipe, model: ModelInfo, scorers: Mapping[str, ModelInfo], sequence: int
) -> dict[str, Need]:
    """Compare each need with a node's memory. A pool's need has its table's name."""
    device, host = node.device, node.host
    memory = memory_needed(recipe, model, scorers, sequence)
    trainers = recipe.resources.devices_per_node
    pools = {_table(name): pool for name, pool in recipe.pools.items()}
    kind = recipe.resources.accelerator.upper()
    if kind == "CPU":
        total = memory["trainer"] * trainers + memory.get("host", 0)
        total += sum(memory[name] * (pool.devices_per_node or trainers) for name, pool in pools.items())
        return {"all": Need(kind, "for weights, optimizer state and one sequence", total, host)}
    needs = {
        "trainer": Need(kind, "for a trainer's weights, state and one sequence", memory["trainer"], device),
        "host": Need(
            "host", "for what trainers and sleeping servers keep there", memory.get("host", 0), host
        ),
    }
    for name, pool in pools.items():
        if not isinstance(pool, Engine) or not pool.is_server:
            needs[name] = Need(kind, f"for the model of {name}", memory[name], device)
            continue
        share = int(pool.resolved_memory_share * device)
        needs[name] = Need(
            kind, f"within {name}.memory_share, for {pool.engine}'s model", memory[name], share
        )
        if not pool.devices_per_node:
            both = share + memory_estimate.resident_memory(model.shape, recipe, scorers).idle
            needs[f"{name} turn"] = Need(kind, f"for {name}.memory_share beside a trainer", both, device)
    return needs
