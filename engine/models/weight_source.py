"""Where a model's weights come from: its files, and any checkpoints on top of them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rlctl.config.schema.lora import Lora
from rlctl.engine.models import bnb, shards
from rlctl.engine.models.lora import Adapter
from rlctl.engine.models.meta_model import meta_model
from rlctl.engine.models.weight_layout import WeightLayout
from rlctl.run.checkpoints import WEIGHTS
from rlctl.run.folder import RunFolder
from rlctl.run.plan import CheckpointKind, ModelInfo, Plan, Quantization
from rlctl.system.liveness import note_progress


class Overlay(NamedTuple):
    """A checkpoint that has either all the weights, or an adapter to merge into the weights below it."""

    folder: Path
    lora: Lora
    is_native: bool
    """Whether the checkpoint's run used the native kernels, which decides the targets of its adapter."""
    quantization: Quantization | None = None
    """How that run quantised the weights below its adapter."""

    @classmethod
    def of(cls, folder: Path, kind: CheckpointKind) -> Self:
        return cls(folder, Lora.model_validate(kind.lora), kind.is_native, kind.quantization)


def starting_overlays(plan: Plan, start: Path | None) -> list[Overlay]:
    if start and plan.serving:
        folder, kinds = RunFolder(start.parent), plan.serving.checkpoints
        return [Overlay.of(folder.served_checkpoint(index), kind) for index, kind in enumerate(kinds)]
    return [Overlay.of(start, plan.start_kind)] if start and plan.start_kind else []


def split_off_adapter(plan: Plan, overlays: list[Overlay]) -> tuple[list[Overlay], Overlay | None]:
    """Return the starting overlays that are merged, and the adapter that the policy keeps apart, if any.

    A run keeps an adapter apart to train it further, or to evaluate or serve it over quantised weights.
    """
    is_over_quantised = plan.quantization and not plan.recipe.algorithm.trains
    if overlays and overlays[-1].lora.rank and (plan.continues_adapter or is_over_quantised):
        return overlays[:-1], overlays[-1]
    return overlays, None


class WeightSource:
    def __init__(self, info: ModelInfo, overlays: Sequence[Overlay] = ()) -> None:
        self._info = info
        self.stored = WeightLayout(Path(info.folder), info.trusted)
        self._full_checkpoint: Path | None = None
        self._overlays: list[Overlay] = []
        for overlay in overlays:
            if overlay.lora.rank:
                self._overlays.append(overlay)
            else:
                self._full_checkpoint = overlay.folder
                self._overlays = []

    def fill(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        """Fill a model in place, a tensor at a time. A sharded tensor gets only this rank's rows."""
        parameters = {name: tensor for name, tensor in parameters.items() if tensor.numel()}  # of this stage
        for name, values in self.stored.read(buffers):
            shards.put(buffers[name], values)
        if self._full_checkpoint and not self._overlays:
            shards.read(self._full_checkpoint, WEIGHTS, parameters)
        else:
            for name, values in self.parameters(parameters):
                shards.put(parameters[name], values)

    def parameters(self, names: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield each full parameter on the host, with adapters merged in float32.

        An adapter that was trained over quantised weights is merged into their dequantised values.
        """
        adapters = [self._load_adapter(overlay) for overlay in self._overlays]
        for name, weight in self._unmerged(self.stored.parameters if names is None else names):
            is_quantised = name in self._stored_quantised
            for overlay, (adapter, factors) in zip(self._overlays, adapters, strict=True):
                if overlay.quantization and name in self.stored.quantisable and not is_quantised:
                    weight = self._quantise(name, weight, overlay.quantization).dequantise()
                    weight = weight.T if name in self.stored.transposed else weight
                if name in adapter.targets:
                    weight = adapter.merged(name, weight.float(), factors.__getitem__)
                    is_quantised = False
            yield name, weight

    def quantised(self, quantization: Quantization, device: torch.device) -> dict[str, bnb.QuantisedWeight]:
        """Return the weights that stay quantised, on the device. Those that are stored so are not changed."""
        changed = {name for overlay in self._overlays for name in self._load_adapter(overlay)[0].targets}
        weights = {}
        for name in sorted(self.stored.quantisable):
            if name in self._stored_quantised and name not in changed:
                weights[name] = self.stored.tensors.read_quantised(self._stored_quantised[name]).to(device)
                note_progress()
        for name, weight in self.parameters(self.stored.quantisable - weights.keys()):
            weights[name] = self._quantise(name, weight.to(device), quantization)
            note_progress()
        return weights

    @cached_property
    def _stored_quantised(self) -> dict[str, str]:
        return {} if self._full_checkpoint else self.stored.bnb_weights

    def _quantise(self, name: str, weight: Tensor, quantization: Quantization) -> bnb.QuantisedWeight:
        weight = weight.to(getattr(torch, quantization.dtype))
        return bnb.quantise(weight.T if name in self.stored.transposed else weight, quantization.scheme)

    def _unmerged(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        if not self._full_checkpoint:
            yield from self.stored.read(names)
            return
        for name in self.stored.parameters_by_file:
            if name in names:
                weight = torch.empty(self.stored.parameters[name])
                shards.read(self._full_checkpoint, WEIGHTS, {name: weight})
                yield name, weight

    def _load_adapter(self, overlay: Overlay) -> tuple[Adapter, dict[str, Tensor]]:
        model = meta_model(Path(self._info.folder), self._info.trusted)
        adapter = Adapter(model, overlay.lora, is_native=overlay.is_native)
        return adapter, adapter.read(overlay.folder)
