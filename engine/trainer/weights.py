"""The master weights, and the copies of them that the trainer and the sampler compute with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from rlctl.engine.models import shards
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.trainer import offload
from rlctl.engine.trainer.placement import Placement

Load = Callable[[LanguageModel], None]
"""Fills an allocated model with its initial weights."""
NamedShards = Mapping[str, Tensor | shards.Shard]
"""Tensors with the names and the sharding of the master weights."""


class Weights(ABC):
    trained: LanguageModel
    """The model whose backward pass leaves the gradient, summed over ranks, in the master weights."""
    masters: dict[str, nn.Parameter]
    """The master weights. With LoRA, these are only the adapter's."""

    def __init__(self, model: LanguageModel, placement: Placement, load: Load) -> None:
        self._placement = placement
        self.trained = self._place(model)
        load(model)
        self.masters = {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}
        self._base: dict[str, Tensor] = dict(model.base_parameters())

    @abstractmethod
    def _place(self, model: LanguageModel) -> LanguageModel: ...

    @abstractmethod
    def publish(self) -> None:
        """Update the compute copies from the master weights, in place."""

    @abstractmethod
    def frozen(self, model: LanguageModel) -> LanguageModel:
        """Allocate another model, which only computes log-probabilities."""

    @abstractmethod
    def for_sampler(self, build_model: Callable[[], LanguageModel]) -> LanguageModel:
        """Return an unsharded model that follows the master weights."""

    def sampling(self, active: bool) -> None:  # noqa: B027
        """Prepare for use of the sampler's model if `active`, or else for use of the trained model."""

    def merged_parameters(
        self, values: NamedShards, names: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the base model's parameters, with any adapter merged, as if the master weights were `values`.

        Each parameter is unsharded, on the device and in the compute dtype. All ranks must iterate together.
        """
        adapter = self.trained.adapter
        for name in self._base if names is None else names:
            weight = self._gather(values.get(name, self._base[name]))
            if adapter and name in adapter.targets:
                weight = adapter.merged(name, weight, lambda factor: self._gather(values[factor]))
            yield name, weight

    def _gather(self, tensor: Tensor | shards.Shard) -> Tensor:
        return shards.all_gather(tensor, self._placement.device, self._placement.dtype)

    def fill(self, model: LanguageModel, values: NamedShards, *, everything: bool = False) -> None:
        """Set the weights of a model without an adapter, as if the master weights were `values`.

        With LoRA, only the adapted weights are set, unless `everything` is true.
        """
        parameters, adapter = model.base_parameters(), self.trained.adapter
        for name, weight in self.merged_parameters(
            values, adapter.targets if adapter and not everything else None
        ):
            shards.put(parameters[name], weight)


class UnshardedWeights(Weights):
    """The trainer and the sampler use the same module."""

    def __init__(self, model: LanguageModel, placement: Placement, load: Load) -> None:
        super().__init__(model, placement, load)
        self._compute_copies: list[tuple[Tensor, Tensor]] = []
        self._merged = False
        if placement.dtype != placement.master_dtype:
            for name, parameter in self.masters.items():
                self.masters[name] = master = nn.Parameter(parameter.data)
                parameter.data = parameter.data.to(placement.dtype)
                parameter.register_post_accumulate_grad_hook(partial(_accumulate_gradient, master))
                self._compute_copies.append((parameter, master))
        model.fuse_projections()
        self._unmerged: dict[str, Tensor] = {}

    def _place(self, model: LanguageModel) -> LanguageModel:
        return self._placement.unsharded(model)

    @torch.no_grad()
    def publish(self) -> None:
        for parameter, master in self._compute_copies:
            parameter.copy_(master)

    def frozen(self, model: LanguageModel) -> LanguageModel:
        return self._placement.frozen(model)

    def for_sampler(self, build_model: Callable[[], LanguageModel]) -> LanguageModel:
        return self.trained

    @torch.no_grad()
    def sampling(self, active: bool) -> None:
        """Merge the adapter in place, where CUDA graphs expect the weights, or undo that.

        Rounding cannot be undone, so the unmerged weights wait on the host.
        """
        adapter = self.trained.adapter
        if not adapter or active == self._merged:
            return
        parameters = self.trained.base_parameters()
        for name in adapter.targets:
            weight = parameters[name]
            if name not in self._unmerged:
                on_host = offload.on_host(weight.shape, weight.dtype, weight.device)
                self._unmerged[name] = on_host.copy_(weight)
            if active:
                weight.copy_(adapter.merged(name, weight, lambda key: self._gather(self.masters[key])))
            else:
                weight.copy_(self._unmerged[name], non_blocking=True)
            self._base[name] = self._unmerged[name] if active else weight
        adapter.set_enabled(not active)
        self._merged = active


class ShardedWeights(Weights):
    """FSDP2 shards the master weights over the ranks. A sampler in the same process has a full copy."""

    _sampler_model: LanguageModel | None = None

    def _place(self, model: LanguageModel) -> LanguageModel:
        return self._placement.sharded(model)

    def publish(self) -> None:
        if self._sampler_model:
            self.fill(self._sampler_model, self.masters)

    def frozen(self, model: LanguageModel) -> LanguageModel:
        return self._placement.sharded(model.requires_grad_(False))

    def for_sampler(self, build_model: Callable[[], LanguageModel]) -> LanguageModel:
        self._sampler_model = self._placement.frozen(build_model())
        self.fill(self._sampler_model, self.masters, everything=True)
        buffers = dict(self._sampler_model.hf.named_buffers())
        for name, buffer in self.trained.base_buffers().items():
            buffers[name].copy_(buffer)
        return self._sampler_model


def _accumulate_gradient(master: Tensor, parameter: Tensor) -> None:
    """Add a micro-batch's gradient to the master weight's, in float32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
