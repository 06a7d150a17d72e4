"""Checks that a run's models fit the nodes' devices and hosts, and finds the run's layout."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from rlctl.config.recipe import Recipe
from rlctl.config.validate.engine_rules import engines
from rlctl.engine.jobs.memory_advice import MemoryAdvice
from rlctl.engine.jobs.memory_needs import Need, memory_needed, needs_on
from rlctl.engine.jobs.node_sizes import NodeSizes
from rlctl.engine.models import memory_estimate
from rlctl.engine.models.auto_settings import Workload, with_sharding_chosen
from rlctl.engine.models.model_info import adapter_size
from rlctl.errors import BadInput
from rlctl.run.layout import Layout, ReplicaLayout
from rlctl.run.plan import ModelInfo
from rlctl.text.display import size


class MemoryPlan(NamedTuple):
    layout: Layout
    trainer_bytes: int
    other_bytes: dict[str, int]
    """The bytes per device of each pool, and per `host`."""
    notes: list[str]
    """About a run that barely fits."""


def plan_memory(
    recipe: Recipe, model: ModelInfo, scorers: Mapping[str, ModelInfo], sequence: int, nodes: NodeSizes
) -> MemoryPlan:
    """Estimate a run's memory, and refuse the run if it is known not to fit the nodes."""
    _require_fit(recipe, model, scorers, sequence, nodes)
    notes = _notes(recipe, model, scorers, sequence, nodes)
    if nodes.least.device or recipe.resources.nodes == 1:
        recipe = with_sharding_chosen(Workload(model.shape, scorers, sequence), recipe, nodes.least.device)
    memory = memory_needed(recipe, model, scorers, sequence)
    return MemoryPlan(_layout(recipe), memory.pop("trainer"), memory, notes)


def _layout(recipe: Recipe) -> Layout:
    train = recipe.train
    replicas = {
        place: ReplicaLayout(engine.tensor_parallel, engine.pipeline_parallel, engine.expert_parallel)
        for place, engine in engines(recipe).items()
    }
    ranks = recipe.resources.ranks if recipe.algorithm.trains else 0
    return Layout(ranks, train.sharding, train.context_parallel, train.expert_parallel, replicas)


def _require_fit(
    recipe: Recipe, model: ModelInfo, scorers: Mapping[str, ModelInfo], sequence: int, nodes: NodeSizes
) -> None:
    """`auto` sharding counts as `full` here, since it is `hybrid` only where that fits."""

    def needs_of(variant: Recipe) -> dict[str, Need]:
        shape = model.shape
        if variant.lora != recipe.lora:
            try:
                shape = msgspec.structs.replace(shape, adapter=adapter_size(model, variant.lora))
            except BadInput:  # the model has no such targets, so the change is no help
                variant = recipe
        return needs_on(nodes.best, variant, msgspec.structs.replace(model, shape=shape), scorers, sequence)

    for name, need in needs_of(recipe).items():
        if need.short:
            advice = MemoryAdvice(recipe, model, scorers, needs_of, nodes.devices).text(name)
            raise BadInput("resources", f"the run does not fit ({_shortage(need)})", advice)


def _shortage(need: Need) -> str:
    return (
        f"{need.memory} memory: {size(need.needed)} needed {need.purpose}, {size(need.available)} available"
    )


def _notes(
    recipe: Recipe, model: ModelInfo, scorers: Mapping[str, ModelInfo], sequence: int, nodes: NodeSizes
) -> list[str]:
    needs = needs_on(nodes.least, recipe, model, scorers, sequence)
    for need in needs.values():
        if need.short:
            cause = f"the run does not fit every node that it may be placed on ({_shortage(need)})"
            return [f"{cause}: the scheduler does not compare memory, so drain the smaller nodes"]
    checkpoint = memory_estimate.checkpoint_bytes(model.shape, recipe, full=True) // recipe.resources.nodes
    peak, host = (needs.get("host") or needs["all"]).needed + checkpoint, nodes.least.host
    if host and peak > host:
        cause = (
            f"a full checkpoint is first copied to host memory, which then needs {size(peak)} of {size(host)}"
        )
        return [f'{cause}: a pause would fail, and so would a save unless checkpoint.save is "weights"']
    return []
