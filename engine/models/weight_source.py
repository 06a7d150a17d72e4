"""Where a model's weights come from: its files, and any checkpoints on top of them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from rlctl.config.schema.lora import Lora
from rlctl.engine.models import shards
from rlctl.engine.models.lora import Adapter
from rlctl.engine.models.meta_model import meta_model
from rlctl.engine.models.weight_layout import WeightLayout
from rlctl.run.checkpoints import WEIGHTS
from rlctl.run.plan import ModelInfo, Plan


class Overlay(NamedTuple):
    """A checkpoint: all the weights, or an adapter to merge into those below."""

    folder: Path
    lora: Lora


def starting_overlays(plan: Plan, start: Path | None) -> list[Overlay]:
    lora = Lora.model_validate(plan.source.lora if plan.source else {})
    return [Overlay(start, lora)] if start else []


class WeightSource:
    def __init__(self, plan: ModelInfo, overlays: Sequence[Overlay] = ()) -> None:
        self._plan, self.stored = plan, WeightLayout(Path(plan.folder), plan.trusted)
        self._whole: Path | None = None
        self._adapters: list[Overlay] = []
        for overlay in overlays:
            if overlay.lora.rank:
                self._adapters.append(overlay)
            else:
                self._whole, self._adapters = overlay.folder, []

    def fill(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        """In place, a tensor at a time. Of a sharded one, only this rank's rows are kept."""
        for name, values in self.stored.read(buffers):
            shards.put(buffers[name], values)
        if self._whole and not self._adapters:
            shards.read(self._whole, WEIGHTS, parameters)
        else:
            for name, values in self.parameters():
                shards.put(parameters[name], values)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole and on the host, with adapters merged in float32."""
        mergers = [self._merger(one) for one in self._adapters]
        for name, weight in self._unmerged():
            for adapter, factors in mergers:
                if name in adapter.targets:
                    weight = adapter.merged(name, weight.float(), factors.__getitem__)
            yield name, weight

    def _unmerged(self) -> Iterator[tuple[str, Tensor]]:
        if not self._whole:
            yield from self.stored.read(self.stored.parameters)
            return
        for name, shape in self.stored.parameters.items():
            shards.read(self._whole, WEIGHTS, {name: (weight := torch.empty(shape))})
            yield name, weight

    def _merger(self, overlay: Overlay) -> tuple[Adapter, dict[str, Tensor]]:
        adapter = Adapter(meta_model(Path(self._plan.folder), self._plan.trusted), overlay.lora)
        return adapter, adapter.read(overlay.folder)
