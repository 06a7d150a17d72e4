"""Checks that a run's models fit their devices and hosts, and suggests changes if they do not.

The estimates are the least that a run needs: weights and state, and the longest sequence on its own.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.engine.jobs.starting_model import why_not_quantised
from rlctl.engine.models import memory_estimate
from rlctl.engine.models.model_info import adapter_size
from rlctl.errors import BadInput
from rlctl.run.plan import ModelInfo, ModelShape
from rlctl.system import machine
from rlctl.text.display import size

_SUGGESTED_LORA_RANK = 16
_ATTENTION_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
_OFFLOADS = (
    ["activations"],
    ["optimizer"],
    ["optimizer", "parameters"],
    ["optimizer", "parameters", "activations"],
)
_LOWEST_BFLOAT16_LR = 0.02 / 400  # a lower rate cannot move a bfloat16 weight of the usual size, 0.02


class Need(NamedTuple):
    """The bytes that a run needs of one kind of memory. `available` is 0 if it is unknown."""

    memory: str
    purpose: str
    needed: int
    available: int

    @property
    def short(self) -> int:
        return max(0, self.needed - self.available) if self.available else 0


class Change(NamedTuple):
    key: str
    value: Any
    remark: str = ""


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


def _needs(
    recipe: Recipe, model: ModelInfo, scorers: Mapping[str, ModelInfo], sequence: int, device: int, host: int
) -> dict[str, Need]:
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


def check_memory(
    recipe: Recipe, model: ModelInfo, scorers: Mapping[str, ModelInfo], sequence: int
) -> list[str]:
    """Refuse a run that does not fit this machine. Returns notes about a run that barely fits."""
    device, host = machine.memory_bytes(recipe.resources.accelerator), machine.memory_bytes("cpu")
    shape = model.shape

    def needs_of(variant: Recipe) -> dict[str, Need]:
        sized = shape
        if variant.lora != recipe.lora:
            try:
                sized = msgspec.structs.replace(shape, adapter=adapter_size(model, variant.lora))
            except BadInput:  # the model has no such targets, so the change is no help
                variant = recipe
        return _needs(variant, msgspec.structs.replace(model, shape=sized), scorers, sequence, device, host)

    needs = needs_of(recipe)
    for name, need in needs.items():
        if need.short:
            raise BadInput(
                "resources",
                f"the run does not fit ({need.memory} memory: {size(need.needed)} needed {need.purpose}, "
                f"{size(need.available)} available)",
                _advice(recipe, shape, name, needs_of),
            )
    checkpoint = memory_estimate.checkpoint_bytes(shape, recipe, full=True) // recipe.resources.nodes
    peak = (needs.get("host") or needs["all"]).needed + checkpoint
    if peak > host:
        cause = (
            f"a full checkpoint is first copied to host memory, which then needs {size(peak)} of {size(host)}"
        )
        return [f'{cause}: a pause would fail, and so would a save unless checkpoint.save is "weights"']
    return []


def _advice(
    recipe: Recipe, shape: ModelShape, name: str, needs_of: Callable[[Recipe], dict[str, Need]]
) -> str:
    """List the changes that are enough alone, and those that reduce the shortage and worsen no other."""
    before = needs_of(recipe)
    enough: dict[str, str] = {}
    partial: dict[str, str] = {}
    for key, value, remark in _changes(recipe, shape):
        after = needs_of(_with_value(recipe, key, value))
        short = after[name].short if name in after else 0
        worsens_another = any(
            need.short > (before[other].short if other in before else 0) for other, need in after.items()
        )
        if key in enough or worsens_another or short >= 0.99 * before[name].short:
            continue
        setting = f"{key} = {json.dumps(value)}{remark}"
        partial.pop(key, None)
        if short:
            partial[key] = f"{setting} (then {size(short)} short)"
        else:
            enough[key] = setting
    sentences = []
    if enough:
        sentences.append(f"Any one of these is enough: {'; '.join(enough.values())}.")
    if partial:
        sentences.append(f"These help, and can be combined: {'; '.join(partial.values())}.")
    if not enough:
        sentences.append("Otherwise, use a smaller model.")
    return " ".join(sentences)


def _changes(recipe: Recipe, shape: ModelShape) -> Iterator[Change]:
    """Yield the changes that may save memory. The values of one key go from mild to strong."""
    train = recipe.train
    trainers = recipe.resources.devices_per_node
    if recipe.algorithm.trains:
        if not recipe.lora.rank:
            yield Change("lora.rank", _SUGGESTED_LORA_RANK)
        elif not recipe.lora.targets:
            yield Change("lora.targets", _ATTENTION_TARGETS)
        for added in _OFFLOADS:
            if "parameters" not in added or not recipe.model.is_quantized:
                yield Change("train.offload", list(dict.fromkeys([*train.offload, *added])))
        for dropped in train.offload:
            yield Change("train.offload", [part for part in train.offload if part != dropped])
        if recipe.model.dtype == "bfloat16" and train.lr >= _LOWEST_BFLOAT16_LR:
            yield Change("train.master_dtype", "bfloat16")
        yield Change("train.gradient_checkpointing", True)
        for factor in (2, 4, 8):
            if trainers * factor <= 8:
                yield Change("resources.devices_per_node", trainers * factor)
        for factor in (2, 4, 8):
            yield Change("resources.nodes", recipe.resources.nodes * factor)
    yield Change("model.dtype", "bfloat16")
    if not why_not_quantised(recipe, shape):
        yield Change("model.quantization", "nf4")
    rollout = {"rollout": recipe.rollout} if recipe.generates else {}
    for name, pool in (rollout | recipe.scorers).items():
        if not pool.devices_per_node:
            yield Change(
                f"{name}.devices_per_node", pool.devices_per_worker if isinstance(pool, Engine) else 1
            )
        if isinstance(pool, Engine) and pool.is_server:
            for width in (2, 4, 8):
                if width > pool.tensor_parallel:
                    remark = ", with as many devices" if width > (pool.devices_per_node or trainers) else ""
                    yield Change(f"{name}.tensor_parallel", width, remark)
            for percent in sorted(
                range(10, 100, 5), key=lambda percent: abs(percent - 100 * pool.resolved_memory_share)
            ):
                yield Change(f"{name}.memory_share", percent / 100)


def _with_value(recipe: Recipe, key: str, value: Any) -> Recipe:
    recipe = recipe.model_copy(deep=True)
    table, _, name = key.rpartition(".")
    setattr(recipe.scorers.get(table) or getattr(recipe, table), name, value)
    return recipe
