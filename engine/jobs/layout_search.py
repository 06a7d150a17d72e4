"""Searches for the smallest layout in which a run fits: the fewest nodes, then devices, then splits."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.config.validate.engine_rules import engines
from rlctl.engine.jobs.layout_checks import context_parallel_sizes, expert_parallel_sizes
from rlctl.run.plan import ModelShape

Settings = dict[str, Any]
"""Values by their dotted keys, as in `--set`."""

_USUAL_NODE_DEVICES = 8
_NODE_FACTORS = (1, 2, 3, 4, 6, 8, 16, 32)
_CONTEXT = "train.context_parallel"


class _Split(NamedTuple):
    ranks: int
    """The product of the parallel sizes."""
    settings: Settings


def with_settings(recipe: Recipe, settings: Settings) -> Recipe:
    """Return a copy of a recipe with other values, which are not validated."""
    for key, value in settings.items():
        name, *position, field = key.split(".")
        table = getattr(recipe, name)
        if position:
            index = int(position[0])
            table = [*table[:index], table[index].model_copy(update={field: value}), *table[index + 1 :]]
        else:
            table = table.model_copy(update={field: value})
        recipe = recipe.model_copy(update={name: table})
    return recipe


@dataclass(frozen=True)
class LayoutSearch:
    recipe: Recipe
    shape: ModelShape
    short_of_memory: Callable[[Recipe], set[str]]
    """Names the parts of a run that do not fit. A pool has its table's name."""
    is_valid: Callable[[Recipe], bool]

    def within(self, devices: Sequence[int]) -> Settings | None:
        """Return the changes that give the smallest layout on nodes that have so many devices each."""
        largest_first = sorted(devices, reverse=True)
        least = self.recipe.resources.nodes
        counts = sorted({*(least * factor for factor in _NODE_FACTORS), len(devices)})
        usable = (nodes for nodes in counts if least <= nodes <= len(devices))
        return self._smallest({nodes: largest_first[nodes - 1] for nodes in usable})

    def beyond(self, devices: Sequence[int]) -> Settings | None:
        """Return the same for a cluster that may have more nodes, and more devices in each."""
        size = max([_USUAL_NODE_DEVICES, self.recipe.workers_per_node, *devices])
        return self._smallest({self.recipe.resources.nodes * factor: size for factor in _NODE_FACTORS})

    def _smallest(self, node_devices: Mapping[int, int]) -> Settings | None:
        """`node_devices` has the most devices that a node can give, for each number of nodes."""
        pools = {size: list(self._pool_choices(size)) for size in set(node_devices.values())}
        for nodes, size in node_devices.items():
            for devices in range(self.recipe.workers_per_node, size + 1):
                for choice in pools[size]:
                    if (found := self._on_devices(choice, nodes, devices)) is not None:
                        return {key: value for key, value in found.items() if value != self._value(key)}
        return None

    def _value(self, key: str) -> Any:
        table, _, name = key.rpartition(".")
        return getattr(self.recipe.scorers.get(table) or getattr(self.recipe, table), name)

    def _pool_choices(self, size: int) -> Iterator[Settings]:
        """Yield the smallest pools that fit: with the teachers where they are, and then each in a pool."""
        colocated = [place for place, teacher in self.recipe.teachers.items() if not teacher.devices_per_node]
        moved = {f"{place}.devices_per_node": 1 for place in colocated}
        for settings in [{}, moved] if moved else [{}]:
            for place, engine in engines(with_settings(self.recipe, settings)).items():
                if engine.devices_per_node:
                    settings = settings | self._smallest_pool(settings, place, engine, size)
            yield settings

    def _smallest_pool(self, settings: Settings, place: str, engine: Engine, size: int) -> Settings:
        """A pool's memory depends on its own keys alone. If no split fits, the pool stays as it is."""
        for devices, split in _replica_splits(place, engine, size):
            pool = split | {
                f"{place}.devices_per_node": math.ceil(engine.devices_per_node / devices) * devices
            }
            variant = with_settings(self.recipe, settings | pool)
            if place not in self.short_of_memory(variant) and self.is_valid(variant):
                return pool
        return {}

    def _on_devices(self, pools: Settings, nodes: int, devices: int) -> Settings | None:
        """Return the least split layout that fits. The trainers get the devices that the pools leave."""
        recipe = with_settings(self.recipe, pools)
        trainers = devices - recipe.workers_per_node + recipe.resources.devices_per_node
        if trainers < 1:
            return None
        resources = {"resources.nodes": nodes, "resources.devices_per_node": trainers}
        recipe = with_settings(recipe, resources)
        samplers = [_Split(1, {})]
        if recipe.generates and not recipe.rollout.devices_per_node:
            splits = _replica_splits("rollout", recipe.rollout, trainers)
            samplers = [split for split in splits if not trainers % split.ranks]
        trainer_splits = _trainer_splits(recipe, self.shape)
        widest = itertools.product(samplers[-2:], _with_most_context(trainer_splits))
        if all(self.short_of_memory(with_settings(recipe, one | other)) for (_, one), (_, other) in widest):
            return None  # a narrower split needs more memory
        pairs = itertools.product(samplers, trainer_splits)
        for (_, sampler), (_, trainer) in sorted(pairs, key=lambda pair: pair[0].ranks * pair[1].ranks):
            variant = with_settings(recipe, sampler | trainer)
            if not self.short_of_memory(variant) and self.is_valid(variant):
                return resources | trainer | sampler | pools
        return None


def _trainer_splits(recipe: Recipe, shape: ModelShape) -> list[_Split]:
    """List the trainers' layouts that are split no less than the recipe's."""
    if not recipe.algorithm.trains:
        return [_Split(1, {})]
    train, ranks = recipe.train, recipe.resources.ranks
    shardings = [train.sharding, "full"] if train.sharding == "hybrid" else [train.sharding]
    return [
        _Split(
            context * experts,
            {"train.sharding": sharding, _CONTEXT: context, "train.expert_parallel": experts},
        )
        for sharding in shardings
        for context in context_parallel_sizes(shape)
        for experts in expert_parallel_sizes(shape)
        if context >= train.context_parallel and experts >= train.expert_parallel
        if not ranks % context and not ranks % experts
    ]


def _with_most_context(splits: list[_Split]) -> list[_Split]:
    most = max((split.settings.get(_CONTEXT, 1) for split in splits), default=1)
    return [split for split in splits if split.settings.get(_CONTEXT, 1) == most]


def _replica_splits(place: str, engine: Engine, most: int) -> Iterator[_Split]:
    """Yield the ways to split one replica over at most so many devices, from the narrowest to the widest."""
    tensor, pipeline, experts = (f"{place}.{kind}_parallel" for kind in ("tensor", "pipeline", "expert"))
    least = engine.devices_per_worker * engine.ranks_per_replica
    yield _Split(least, {})
    for devices in range(max(2, least), most + 1):
        if engine.is_server:
            yield _Split(devices, {tensor: devices, experts: devices if engine.expert_parallel > 1 else 1})
        else:  # experts first, since a pipeline's ranks wait for each other
            yield _Split(devices, {pipeline: 1, experts: devices})
            yield _Split(devices, {pipeline: devices, experts: 1})
