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
from rlctl.run.folder import RunFolder
from rlctl.run.plan import ModelInfo, Plan


class Overlay(NamedTuple):
    """A checkpoint that has either all the weights, or an adapter to merge into the weights below it."""

    folder: Path
    lora: Lora
    is_native: bool
    """Whether the checkpoint's run used the native kernels, which decides the targets of its adapter."""


def starting_overlays(plan: Plan, start: Path | None) -> list[Overlay]:
    if not start:
        return []
    if plan.serving:
        folder = RunFolder(start.parent)
        return [
            Overlay(folder.served_checkpoint(index), Lora.model_validate(served.lora), served.is_native)
            for index, served in enumerate(plan.serving.checkpoints)
        ]
    source = plan.source
    return [
        Overlay(start, Lora.model_validate(source.lora if source else {}), bool(source and source.is_native))
    ]


class WeightSource:
    def __init__(self, info: ModelInfo, overlays: Sequence[Overlay] = ()) -> None:
        self._info = info
        self.stored = WeightLayout(Path(info.folder), info.trusted)
        self._full_checkpoint: Path | None = None
        self._adapters: list[Overlay] = []
        for overlay in overlays:
            if overlay.lora.rank:
                self._adapters.append(overlay)
            else:
                self._full_checkpoint = overlay.folder
                self._adapters = []

    def fill(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        """Fill a model in place, a tensor at a time. A sharded tensor gets only this rank's rows."""
        for name, values in self.stored.read(buffers):
            shards.put(buffers[name], values)
        if self._full_checkpoint and not self._adapters:
            shards.read(self._full_checkpoint, WEIGHTS, parameters)
        else:
            for name, values in self.parameters():
                shards.put(parameters[name], values)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each full parameter on the host, with adapters merged in float32."""
        adapters = [self._load_adapter(overlay) for overlay in self._adapters]
        for name, weight in self._unmerged():
            for adapter, factors in adapters:
                if name in adapter.targets:
                    weight = adapter.merged(name, weight.float(), factors.__getitem__)
            yield name, weight

    def _unmerged(self) -> Iterator[tuple[str, Tensor]]:
        if not self._full_checkpoint:
            yield from self.stored.read(self.stored.parameters)
            return
        for name in self.stored.parameters_by_file:
            weight = torch.empty(self.stored.parameters[name])
            shards.read(self._full_checkpoint, WEIGHTS, {name: weight})
            yield name, weight

    def _load_adapter(self, overlay: Overlay) -> tuple[Adapter, dict[str, Tensor]]:
        model = meta_model(Path(self._info.folder), self._info.trusted)
        adapter = Adapter(model, overlay.lora, is_native=overlay.is_native)
        return adapter, adapter.read(overlay.folder)
