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
"""Gives a model that has its memory its first values."""
Values = Mapping[str, Tensor | shards.Share]
"""Laid out as the masters are."""


class Weights(ABC):
    trained: LanguageModel
    """Its backward pass leaves the gradient, summed over ranks, in the masters."""
    masters: dict[str, nn.Parameter]
    """With LoRA, only the adapter's."""

    def __init__(self, model: LanguageModel, placement: Placement, load: Load) -> None:
        self._placement = placement
        self.trained = self._place(model)
        load(model)
        self.masters = {name: one for name, one in model.hf.named_parameters() if one.requires_grad}
        self._plain: dict[str, Tensor] = dict(model.plain_parameters())

    @abstractmethod
    def _place(self, model: LanguageModel) -> LanguageModel: ...

    @abstractmethod
    def publish(self) -> None:
        """Bring the copies up to date with the masters, in place."""

    @abstractmethod
    def frozen(self, model: LanguageModel) -> LanguageModel:
        """Give memory to another model, which only scores."""

    @abstractmethod
    def for_sampler(self, hollow: Callable[[], LanguageModel]) -> LanguageModel:
        """A whole model that follows the masters."""

    def sampling(self, now: bool) -> None:  # noqa: B027
        """Told before the sampler's model is used, and before the trained one is."""

    def plain(self, values: Values, names: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """The parameters of the model with no adapter, or some of them, if the masters had these values. Each
        is whole, on the device and in the compute dtype. All ranks must go through them together."""
        adapter = self.trained.adapter
        for name in self._plain if names is None else names:
            weight = self._fetch(values.get(name, self._plain[name]))
            if adapter and name in adapter.targets:
                weight = adapter.merged(name, weight, lambda factor: self._fetch(values[factor]))
            yield name, weight

    def _fetch(self, tensor: Tensor | shards.Share) -> Tensor:
        return shards.gather(tensor, self._placement.device, self._placement.dtype)

    def fill(self, model: LanguageModel, values: Values, *, all: bool = False) -> None:
        """Give a model with no adapter, whole or sharded, the weights that follow from these values."""
        parameters, adapter = model.plain_parameters(), self.trained.adapter
        for name, weight in self.plain(values, adapter.targets if adapter and not all else None):
            shards.put(parameters[name], weight)


class OneDevice(Weights):
    """The trainer and the sampler use the same module."""

    def __init__(self, model: LanguageModel, placement: Placement, load: Load) -> None:
        super().__init__(model, placement, load)
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._merged = False
        if placement.dtype != placement.master_dtype:
            for name, parameter in self.masters.items():
                self.masters[name] = master = nn.Parameter(parameter.data)
                parameter.data = parameter.data.to(placement.dtype)
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._copies.append((parameter, master))
        model.lay_out()
        self._aside: dict[str, Tensor] = {}

    def _place(self, model: LanguageModel) -> LanguageModel:
        return self._placement.whole(model)

    @torch.no_grad()
    def publish(self) -> None:
        for parameter, master in self._copies:
            parameter.copy_(master)

    def frozen(self, model: LanguageModel) -> LanguageModel:
        return self._placement.frozen(model)

    def for_sampler(self, hollow: Callable[[], LanguageModel]) -> LanguageModel:
        return self.trained

    @torch.no_grad()
    def sampling(self, now: bool) -> None:
        """An adapter is merged in place, where CUDA graphs expect the weights. Rounding cannot be undone, so
        the frozen weights wait on the host meanwhile."""
        if not (adapter := self.trained.adapter) or now == self._merged:
            return
        live = self.trained.plain_parameters()
        for name in adapter.targets:
            weight = live[name]
            if name not in self._aside:
                self._aside[name] = offload.on_host(weight.shape, weight.dtype, weight.device).copy_(weight)
            if now:
                weight.copy_(adapter.merged(name, weight, lambda factor: self._fetch(self.masters[factor])))
            else:
                weight.copy_(self._aside[name], non_blocking=True)
            self._plain[name] = self._aside[name] if now else weight
        adapter.switch(on=not now)
        self._merged = now


class Sharded(Weights):
    """FSDP2 shards the masters over the ranks. A sampler in the same process has a whole copy."""

    _whole: LanguageModel | None = None

    def _place(self, model: LanguageModel) -> LanguageModel:
        return self._placement.sharded(model)

    def publish(self) -> None:
        if self._whole:
            self.fill(self._whole, self.masters)

    def frozen(self, model: LanguageModel) -> LanguageModel:
        return self._placement.sharded(model.requires_grad_(False))

    def for_sampler(self, hollow: Callable[[], LanguageModel]) -> LanguageModel:
        self._whole = self._placement.frozen(hollow())
        self.fill(self._whole, self.masters, all=True)
        buffers = dict(self._whole.hf.named_buffers())
        for name, buffer in self.trained.plain_buffers().items():
            buffers[name].copy_(buffer)
        return self._whole


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in float32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
