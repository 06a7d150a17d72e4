"""Suggests a layout, and changes of single keys, with which a run that does not fit would."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.config.validate.rules import check_recipe
from rlctl.engine.jobs.layout_search import LayoutSearch, Settings, with_settings
from rlctl.engine.jobs.memory_needs import Need
from rlctl.engine.jobs.replicas import check_replicas
from rlctl.engine.jobs.servers import check_server_splits
from rlctl.engine.jobs.starting_model import why_not_quantised
from rlctl.errors import BadInput
from rlctl.run.plan import ModelInfo, ModelShape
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
_LAYOUT_FRACTION = 0.9
"""The estimate is a lower bound, so a suggested layout takes at most this much of each memory."""


class MemoryAdvice:
    def __init__(
        self,
        recipe: Recipe,
        model: ModelInfo,
        scorers: Mapping[str, ModelInfo],
        needs_of: Callable[[Recipe], dict[str, Need]],
        devices: Sequence[int],
    ) -> None:
        """`devices` are those of each of the daemon's nodes. They are empty if the nodes are not known."""
        self._devices = devices
        self._recipe, self._model, self._scorers, self._needs_of = recipe, model, scorers, needs_of

    def text(self, name: str) -> str:
        """Advise on the unmet need `name`."""
        layout = self._layout()
        enough, partial = self._single_changes(name)
        sentences = [layout] if layout else []
        if enough:
            sentences.append(f"Any one of these is enough: {'; '.join(enough)}.")
        if partial:
            sentences.append(f"These help, and can be combined: {'; '.join(partial)}.")
        if not enough and not layout:
            sentences.append("Otherwise, use a smaller model.")
        return " ".join(sentences)

    def _is_valid(self, variant: Recipe) -> bool:
        try:
            check_recipe(variant)
            check_replicas(variant, self._model, self._scorers)
            check_server_splits(variant, {"policy": self._model, **self._scorers})
        except BadInput:
            return False
        return True

    def _can_start(self, variant: Recipe) -> bool:
        suitable = [count for count in self._devices if count >= variant.workers_per_node]
        return not self._devices or len(suitable) >= variant.resources.nodes

    def _layout(self) -> str:
        def short_of_memory(variant: Recipe) -> set[str]:
            needs = self._needs_of(variant)
            return {
                name for name, need in needs.items() if need.needed > _LAYOUT_FRACTION * need.available > 0
            }

        recipe, devices = self._recipe, self._devices
        if recipe.resources.accelerator == "cpu":  # a node's ranks share its memory, so more are no help
            devices = (recipe.workers_per_node,) * len(devices)
        search = LayoutSearch(recipe, self._model.shape, short_of_memory, self._is_valid)
        if settings := search.within(devices):
            return f"This layout fits: {_options(settings)}."
        if settings := search.beyond(devices):
            condition = "No layout fits the daemon's devices. With more of them, this" if devices else "This"
            return f"{condition} layout fits: {_options(settings)}."
        return ""

    def _single_changes(self, name: str) -> tuple[list[str], list[str]]:
        """List the changes that are enough alone, and those that reduce the shortage and worsen no other."""
        before = self._needs_of(self._recipe)
        enough: dict[str, str] = {}
        partial: dict[str, str] = {}
        for key, value in _changes(self._recipe, self._model.shape):
            variant = with_settings(self._recipe, {key: value})
            if key in enough or not (self._is_valid(variant) and self._can_start(variant)):
                continue
            after = self._needs_of(variant)
            short = after[name].short if name in after else 0
            worsens_another = any(
                need.short > (before[other].short if other in before else 0) for other, need in after.items()
            )
            if worsens_another or short >= 0.99 * before[name].short:
                continue
            setting = f"{key} = {json.dumps(value)}"
            partial.pop(key, None)
            if short:
                partial[key] = f"{setting} (then {size(short)} short)"
            else:
                enough[key] = setting
        return list(enough.values()), list(partial.values())


def _options(settings: Settings) -> str:
    return " ".join(f"--set {key}={value}" for key, value in settings.items())


def _changes(recipe: Recipe, shape: ModelShape) -> Iterator[tuple[str, Any]]:
    """Yield the changes that may save memory. The values of one key go from mild to strong."""
    train = recipe.train
    trainers = recipe.resources.devices_per_node
    if recipe.algorithm.trains:
        if not recipe.lora.rank:
            yield "lora.rank", _SUGGESTED_LORA_RANK
        elif not recipe.lora.targets:
            yield "lora.targets", _ATTENTION_TARGETS
        for added in _OFFLOADS:
            if "parameters" not in added or not recipe.model.is_quantized:
                yield "train.offload", list(dict.fromkeys([*train.offload, *added]))
        for dropped in train.offload:
            yield "train.offload", [part for part in train.offload if part != dropped]
        if recipe.model.dtype == "bfloat16" and train.lr >= _LOWEST_BFLOAT16_LR:
            yield "train.master_dtype", "bfloat16"
        yield "train.gradient_checkpointing", True
        for factor in (2, 4, 8):
            if trainers * factor <= 8:
                yield "resources.devices_per_node", trainers * factor
        for factor in (2, 4, 8):
            yield "resources.nodes", recipe.resources.nodes * factor
    yield "model.dtype", "bfloat16"
    if not why_not_quantised(recipe, shape):
        yield "model.quantization", "nf4"
    rollout = {"rollout": recipe.rollout} if recipe.generates else {}
    for name, pool in (rollout | recipe.scorers).items():
        if not pool.devices_per_node:
            replica = pool.devices_per_worker * pool.ranks_per_replica if isinstance(pool, Engine) else 1
            yield f"{name}.devices_per_node", replica
        if isinstance(pool, Engine) and pool.is_server:
            for width in (2, 4, 8):
                if width > pool.tensor_parallel:
                    yield f"{name}.tensor_parallel", width
            for percent in sorted(
                range(10, 100, 5), key=lambda percent: abs(percent - 100 * pool.resolved_memory_share)
            ):
                yield f"{name}.memory_share", percent / 100
