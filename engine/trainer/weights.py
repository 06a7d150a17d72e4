"""The master weights, and the copies of them that the trainer and the sampler compute with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from rlctl.engine.models import shards
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.lora import Adapter
from rlctl.engine.models.memory_estimate import MAX_CORRECTIONS_FRACTION
from rlctl.engine.trainer import offload
from rlctl.engine.trainer.placement import Placement

Load = Callable[[LanguageModel], None]
"""Fills an allocated model with its initial weights."""
NamedShards = Mapping[str, Tensor | shards.Shard]
"""Tensors with the names and the sharding of the master weights."""
_Undo = Callable[[Tensor], None]
"""Turns a merged weight back into the base model's, in place and bit for bit."""

_PINNED_BYTES = 2**26  # torch rounds a pinned allocation up to a power of two


class Weights(ABC):
    trained: LanguageModel
    """The model whose backward pass leaves the gradient, summed over ranks, in the master weights."""
    masters: dict[str, nn.Parameter]
    """The master weights. With LoRA, these are only the adapter's."""

    def __init__(self, model: LanguageModel, placement: Placement, load: Load) -> None:
        self._placement = placement
        self.meshes = placement.meshes
        self.trained = self._place(model)
        load(model)
        self.masters = {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}
        self._base: dict[str, Tensor] = dict(model.base_parameters())
        self._parameters: dict[str, Tensor] = dict(model.hf.named_parameters())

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

    def before_backward(self, *, is_last: bool) -> None:  # noqa: B027
        """Prepare for a micro-batch's backward pass. `is_last` says that the optimizer step follows."""

    def merged_parameters(
        self, values: NamedShards, names: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the base model's parameters, with any adapter merged, as if the master weights were `values`.

        Each parameter is unsharded, on the device and in the compute dtype. All ranks must iterate together.
        """
        adapter = self.trained.adapter
        for name in self._base if names is None else names:
            weight = self._gather(values[name] if name in values else self._base_weight(name))
            if adapter and name in adapter.targets:
                weight = adapter.merged(name, weight, lambda factor: self._gather(values[factor]))
            yield name, weight

    def sampler_parameters(self, values: NamedShards, *, everything: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters of a model that is not trained, as `merged_parameters` does.

        A quantised model has an adapter, whose factors are not merged. Parameters that training never changes
        are left out, unless `everything` is true.
        """
        adapter = self.trained.adapter
        if not self.trained.quantised:
            yield from self.merged_parameters(values, adapter.targets if adapter and not everything else None)
            return
        for name in self._parameters if everything else values:
            yield name, self._gather(values[name] if name in values else self._parameters[name])

    def _base_weight(self, name: str) -> Tensor:
        """Return a weight of the base model, with no adapter merged."""
        return self._base[name]

    def _gather(self, tensor: Tensor | shards.Shard) -> Tensor:
        group = self.meshes.shard_group if self.meshes else None
        return shards.all_gather(tensor, self._placement.device, self._placement.dtype, group)

    def fill(self, model: LanguageModel, values: NamedShards, *, everything: bool = False) -> None:
        """Set the weights of a model that is not trained, as if the master weights were `values`."""
        parameters = dict(model.hf.named_parameters())
        for name, weight in self.sampler_parameters(values, everything=everything):
            shards.put(parameters[name], weight)


class UnshardedWeights(Weights):
    """The trainer and the sampler use the same module."""

    def __init__(self, model: LanguageModel, placement: Placement, load: Load) -> None:
        super().__init__(model, placement, load)
        self._compute_copies: list[tuple[Tensor, Tensor]] = []
        if placement.dtype != placement.master_dtype:
            for name, parameter in self.masters.items():
                self.masters[name] = master = nn.Parameter(parameter.data)
                parameter.data = parameter.data.to(placement.dtype)
                parameter.register_post_accumulate_grad_hook(partial(_accumulate_gradient, master))
                self._compute_copies.append((parameter, master))
        model.fuse_projections()
        self._undo: dict[str, _Undo] = {}
        """Has an entry for each weight that is merged, also if an OOM has interrupted the merging."""
        self._host_copies: dict[str, _Undo] = {}

    def _place(self, model: LanguageModel) -> LanguageModel:
        return self._placement.unsharded(model)

    @torch.no_grad()
    def publish(self) -> None:
        for parameter, master in self._compute_copies:
            parameter.copy_(master)
        for projection in self.trained.projections:
            if projection.cache:
                projection.cache.clear()

    def frozen(self, model: LanguageModel) -> LanguageModel:
        return self._placement.frozen(model)

    def for_sampler(self, build_model: Callable[[], LanguageModel]) -> LanguageModel:
        return self.trained

    @torch.no_grad()
    def sampling(self, active: bool) -> None:
        """Merge the adapter in place, where CUDA graphs expect the weights, or undo that.

        An adapter over quantised weights is never merged.
        """
        adapter = self.trained.adapter
        if (
            not adapter
            or self.trained.quantised
            or len(self._undo) == (len(adapter.targets) if active else 0)
        ):
            return
        for name in adapter.targets:
            if active and name not in self._undo:
                self._merge(adapter, name)
            elif not active and name in self._undo:
                self._undo[name](self._base[name])
                del self._undo[name]
        adapter.set_enabled(not active)

    def _merge(self, adapter: Adapter, name: str) -> None:
        """Merge one weight, and record how to get its bits back.

        Subtracting a small update restores nearly every element, so the few others are kept on the device.
        Once those are too many, the whole weight waits on the host, which costs a transfer in each step.
        """
        weight = self._base[name]
        factors = {key: self._gather(self.masters[key]) for key in adapter.factor_names(name)}
        merged = adapter.merged(name, weight, factors.__getitem__)
        undo = self._host_copies.get(name)
        if not undo:
            (name_a, lora_a), (name_b, lora_b) = factors.items()
            negated = {name_a: lora_a.clone(), name_b: -lora_b}
            undo = _undo_by_subtraction(
                weight, merged, partial(adapter.merged, name, factor=negated.__getitem__)
            )
        if not undo:
            undo = self._host_copies[name] = _undo_from_host(weight)
        weight.copy_(merged)
        self._undo[name] = undo

    @torch.no_grad()
    def _base_weight(self, name: str) -> Tensor:
        if name not in self._undo:
            return self._base[name]
        weight = self._base[name].clone()
        self._undo[name](weight)
        return weight


def _undo_by_subtraction(
    weight: Tensor, merged: Tensor, subtract: Callable[[Tensor], Tensor]
) -> _Undo | None:
    """Return None if the elements that `subtract(merged)` gets wrong would take too much device memory."""
    if weight.numel() > torch.iinfo(torch.int32).max:
        return None
    bits = torch.int16 if weight.itemsize == 2 else torch.int32  # as floats, 0.0 would equal -0.0
    wrong = (subtract(merged).view(bits) != weight.view(bits)).flatten().nonzero()[:, 0]
    if len(wrong) * (4 + weight.itemsize) > MAX_CORRECTIONS_FRACTION * weight.nbytes:
        return None
    positions, values = wrong.int(), weight.flatten()[wrong]

    def undo(target: Tensor) -> None:
        target.copy_(subtract(target))
        target.view(-1)[positions] = values

    return undo


def _undo_from_host(weight: Tensor) -> _Undo:
    length = _PINNED_BYTES // weight.itemsize
    parts = weight.view(-1).split(length)
    copies = [offload.on_host(part.shape, part.dtype, part.device).copy_(part) for part in parts]

    def undo(target: Tensor) -> None:
        for part, copy in zip(target.view(-1).split(length), copies, strict=True):
            part.copy_(copy, non_blocking=True)

    return undo


class ShardedWeights(Weights):
    """FSDP2 shards the master weights over the ranks. A sampler in the same process has a full copy."""

    _sampler_model: LanguageModel | None = None

    def _place(self, model: LanguageModel) -> LanguageModel:
        return self._placement.sharded(model)

    def before_backward(self, *, is_last: bool) -> None:
        """With hybrid sharding, sum over the nodes once, unless the partial sums must leave the device."""
        if not self._placement.on_host:
            self.trained.set_requires_all_reduce(is_last)  # type: ignore[operator]

    def publish(self) -> None:
        if self._sampler_model:
            self.fill(self._sampler_model, self.masters)

    def frozen(self, model: LanguageModel) -> LanguageModel:
        return self._placement.sharded(model.requires_grad_(False))

    def for_sampler(self, build_model: Callable[[], LanguageModel]) -> LanguageModel:
        self._sampler_model = self._placement.frozen(build_model())
        self.fill(self._sampler_model, self.masters, everything=True)
        buffers = self._sampler_model.base_buffers()
        for name, buffer in self.trained.base_buffers().items():
            buffers[name].copy_(buffer)
        return self._sampler_model


def _accumulate_gradient(master: Tensor, parameter: Tensor) -> None:
    """Add a micro-batch's gradient to the master weight's, in float32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
