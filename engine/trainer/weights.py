"""Float32 master weights, and the copies of them that the trainer and the sampler compute with."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlctl.engine.devices import Device
from rlctl.engine.models.language_model import Critic, LanguageModel


class Weights(Protocol):
    trained: LanguageModel
    """Its backward pass leaves the gradient, summed over ranks, in the masters."""
    whole: LanguageModel
    """For the sampler."""
    masters: dict[str, nn.Parameter]

    def publish(self) -> None:
        """Bring the copies up to date with the masters, in place."""

    def frozen(self, model: LanguageModel) -> LanguageModel:
        """Prepare another model, which only scores."""


class OneDevice:
    """The trainer and the sampler use the same module."""

    def __init__(self, model: LanguageModel, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.trained = self.whole = model.to(device.torch)
        self.masters = dict(model.hf.named_parameters())
        self._copies: list[tuple[Tensor, Tensor]] = []
        if dtype != torch.float32:
            for name, parameter in self.masters.items():
                self.masters[name] = master = nn.Parameter(parameter.data)
                parameter.data = parameter.data.to(dtype)
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._copies.append((parameter, master))
        _lay_out(model)

    @torch.no_grad()
    def publish(self) -> None:
        for parameter, master in self._copies:
            parameter.copy_(master)

    def frozen(self, model: LanguageModel) -> LanguageModel:
        return whole_and_frozen(model, self._device, self._dtype)


class Sharded:
    """FSDP2 shards the masters over the ranks; each rank's sampler has a whole copy."""

    def __init__(self, model: LanguageModel, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        # A critic never samples.
        self.whole = (
            model if isinstance(model, Critic) else whole_and_frozen(copy.deepcopy(model), device, dtype)
        )
        self.trained = self._shard(model)
        self.masters = dict(model.hf.named_parameters())

    def publish(self) -> None:
        if self.whole is not self.trained:
            fill(self.whole, self.masters)

    def frozen(self, model: LanguageModel) -> LanguageModel:
        return self._shard(_freeze(model, self._dtype))

    def _shard(self, model: LanguageModel) -> LanguageModel:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self._device.torch.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*reversed(model.layers()), model]:
            sharded = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            # A sum, not a mean: the loss is already divided by counts over all ranks.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        return model


def whole_and_frozen(model: LanguageModel, device: Device, dtype: torch.dtype) -> LanguageModel:
    return _lay_out(_freeze(model, dtype).to(device.torch))


@torch.no_grad()
def fill(model: LanguageModel, weights: Mapping[str, Tensor]) -> None:
    """Give a model, whole or sharded, weights that are laid out as the masters are."""
    for name, parameter in model.hf.named_parameters():
        values = weights[name].to(parameter.dtype)
        parameter.copy_(values if hasattr(parameter, "to_local") else gathered(values))


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded."""
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole


def _freeze(model: LanguageModel, dtype: torch.dtype) -> LanguageModel:
    """Only parameters are cast: the rotary frequencies are a buffer, and must stay float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.requires_grad_(False)


def _lay_out(model: LanguageModel) -> LanguageModel:
    for projection in model.projections:
        projection.lay_side_by_side()
    return model


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in float32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
