"""Whether a run's models fit their devices and hosts, and if not, what would help.

The figures are the least that a run needs: weights and state, and the longest sequence on its own.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.engine.models import memory_estimate
from rlctl.errors import BadInput
from rlctl.run.plan import ModelInfo, Shape
from rlctl.system import machine
from rlctl.text.display import size

_RANK = 16  # of the adapter that is suggested
_LOWEST_BFLOAT16_LR = 0.02 / 400  # a lower rate cannot move a bfloat16 weight of the usual size, 0.02


class Need(NamedTuple):
    memory: str
    what: str
    needed: int
    available: int

    @property
    def short(self) -> int:
        return max(0, self.needed - self.available) if self.available else 0


def memory_needed(
    recipe: Recipe, shape: Shape, scorers: Mapping[str, ModelInfo], sequence: int
) -> dict[str, int]:
    """Per device of the `trainer` and of each pool, and per `host` if trainers keep anything there."""
    held, recomputes = (
        memory_estimate.held(shape, recipe, scorers),
        recipe.train.gradient_checkpointing is not False,
    )
    activations = (
        sequence * memory_estimate.activation_bytes(shape, recipe, recomputes) * recipe.algorithm.trains
    )
    offloaded = sequence * memory_estimate.offloaded_bytes(shape, recipe, recomputes)
    cache = sequence * memory_estimate.cache_bytes(shape, recipe) * recipe.is_colocated
    needs = {"trainer": held.device + max(activations - offloaded, cache)}
    for name, pool in recipe.pools.items():
        own = scorers[name].shape if name in scorers else shape
        whole = own.parameters * memory_estimate.value_bytes(recipe) + sequence * memory_estimate.cache_bytes(
            own, recipe
        )
        needs[_table(name)] = whole // (pool.width if isinstance(pool, Engine) else 1)
    host = (held.host + offloaded) * recipe.resources.devices_per_node
    return needs | ({"host": host} if host else {})


def _table(pool: str) -> str:
    return "rollout" if pool == "policy" else pool


def _needs(
    recipe: Recipe, shape: Shape, scorers: Mapping[str, ModelInfo], sequence: int, device: int, host: int
) -> dict[str, Need]:
    memory, trainers = memory_needed(recipe, shape, scorers, sequence), recipe.resources.devices_per_node
    pools = {_table(name): one for name, one in recipe.pools.items()}
    if (kind := recipe.resources.accelerator.upper()) == "CPU":
        total = memory["trainer"] * trainers + memory.get("host", 0)
        total += sum(memory[name] * (one.devices_per_node or trainers) for name, one in pools.items())
        return {"all": Need(kind, "for weights, optimizer state and one sequence", total, host)}
    needs = {
        "trainer": Need(kind, "for a trainer's weights, state and one sequence", memory["trainer"], device),
        "host": Need("host", "for what the trainers keep there", memory.get("host", 0), host),
    }
    for name, pool in pools.items():
        if not isinstance(pool, Engine) or not pool.is_server:
            needs[name] = Need(kind, f"for the whole model of {name}", memory[name], device)
            continue
        share = int(pool.share * device)
        needs[name] = Need(
            kind, f"within {name}.memory_share, for {pool.engine}'s model", memory[name], share
        )
        if not pool.devices_per_node:
            both = share + memory_estimate.held(shape, recipe, scorers).idle
            needs[f"{name} turn"] = Need(kind, f"for {name}.memory_share beside a trainer", both, device)
    return needs


def check_memory(recipe: Recipe, shape: Shape, scorers: Mapping[str, ModelInfo], sequence: int) -> list[str]:
    """For a run on this machine. Returns notes."""
    device, host = machine.memory_bytes(recipe.resources.accelerator), machine.memory_bytes("cpu")
    # An adapter has about this many parameters; the real count needs peft, which may not be wanted.
    likely = _RANK * shape.layers * (11 * shape.hidden + 3 * shape.intermediate)
    sized = shape if recipe.lora.rank else msgspec.structs.replace(shape, adapter=likely)

    def needs_of(one: Recipe) -> dict[str, Need]:
        return _needs(one, sized, scorers, sequence, device, host)

    needs = needs_of(recipe)
    for name, need in needs.items():
        if need.short:
            raise BadInput(
                "resources",
                f"the run does not fit ({need.memory} memory: {size(need.needed)} needed {need.what}, "
                f"{size(need.available)} available)",
                _advice(recipe, name, needs_of),
            )
    saved = memory_estimate.checkpoint_bytes(shape, recipe, full=True) // recipe.resources.nodes
    if (peak := (needs.get("host") or needs["all"]).needed + saved) > host:
        cause = (
            f"a full checkpoint is first copied to host memory, which then needs {size(peak)} of {size(host)}"
        )
        return [f'{cause}: a pause would fail, and so would a save unless checkpoint.save is "weights"']
    return []


def _advice(recipe: Recipe, name: str, needs_of: Callable[[Recipe], dict[str, Need]]) -> str:
    """Names the changes that are enough alone, and those that bring the need down and break nothing else."""
    before, enough, partial = needs_of(recipe), dict[str, str](), dict[str, str]()
    for key, words, values in _changes(recipe):
        after = needs_of(_changed(recipe, values))
        short = after[name].short if name in after else 0
        harms = any(
            one.short > (before[other].short if other in before else 0) for other, one in after.items()
        )
        if key not in enough and not harms and short < 0.99 * before[name].short:
            partial.pop(key, None)
            (partial if short else enough)[key] = f"{words} (then {size(short)} short)" if short else words
    sentences = [f"Any one of these is enough: {'; '.join(enough.values())}."] * bool(enough)
    sentences += [f"These help, and can be combined: {'; '.join(partial.values())}."] * bool(partial)
    return " ".join(sentences + ["Otherwise, use a smaller model."] * (not enough))


def _changes(recipe: Recipe) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each has a subject, its words and its values. Those of one subject go from mild to strong."""

    def setting(key: str, value: Any) -> tuple[str, str, dict[str, Any]]:
        return key, f"{key} = {msgspec.json.encode(value).decode().replace(',', ', ')}", {key: value}

    train, trainers = recipe.train, recipe.resources.devices_per_node
    if recipe.algorithm.trains:
        if not recipe.lora.rank:
            yield setting("lora.rank", _RANK)
        for count in (1, 2, 3):
            more = ["optimizer", "parameters", "activations"][:count]
            yield setting("train.offload", list(dict.fromkeys([*train.offload, *more])))
        for dropped in train.offload:
            yield setting("train.offload", [one for one in train.offload if one != dropped])
        if recipe.model.dtype == "bfloat16" and train.lr >= _LOWEST_BFLOAT16_LR:
            yield setting("train.master_dtype", "bfloat16")
        yield setting("train.gradient_checkpointing", True)
        for factor in (2, 4, 8):
            if trainers * factor <= 8:
                yield setting("resources.devices_per_node", trainers * factor)
        for factor in (2, 4, 8):
            yield setting("resources.nodes", recipe.resources.nodes * factor)
    yield setting("model.dtype", "bfloat16")
    for name, pool in {**({"rollout": recipe.rollout} if recipe.generates else {}), **recipe.scorers}.items():
        if not pool.devices_per_node:
            yield setting(f"{name}.devices_per_node", pool.width if isinstance(pool, Engine) else 1)
        if isinstance(pool, Engine) and pool.is_server:
            for split in (one for one in (2, 4, 8) if one > pool.tensor_parallel):
                key, words, values = setting(f"{name}.tensor_parallel", split)
                yield (
                    key,
                    words + ", with as many devices" * (split > (pool.devices_per_node or trainers)),
                    values,
                )
            for share in sorted(range(10, 100, 5), key=lambda share: abs(share - 100 * pool.share)):
                yield setting(f"{name}.memory_share", share / 100)


def _changed(recipe: Recipe, values: dict[str, Any]) -> Recipe:
    recipe = recipe.model_copy(deep=True)
    for key, value in values.items():
        table, _, name = key.rpartition(".")
        setattr(recipe.scorers.get(table) or getattr(recipe, table), name, value)
    return recipe
