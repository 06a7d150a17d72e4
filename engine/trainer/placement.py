"""Allocates a meta-device model: in full on one device, or sharded over the ranks by FSDP2."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from rlctl.engine.models import meta_model
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.parallel.meshes import TrainerMeshes


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    """The compute dtype, which is also the dtype of frozen weights."""
    master_dtype: torch.dtype = torch.float32
    on_host: bool = False
    """Whether shards stay in host memory, from where FSDP fetches one layer at a time."""
    meshes: TrainerMeshes | None = None
    """The ranks over which `sharded` places a model."""

    def unsharded(self, model: LanguageModel) -> LanguageModel:
        meta_model.cast(model, self.dtype, self.master_dtype)
        meta_model.allocate(model, self.device)
        return model

    def frozen(self, model: LanguageModel) -> LanguageModel:
        """Allocate a full model that needs no gradients, for sampling or as a teacher."""
        self.unsharded(model.requires_grad_(False)).fuse_projections()
        return model

    def sharded(self, model: LanguageModel) -> LanguageModel:
        from torch.distributed import fsdp

        from rlctl.engine.parallel.experts import spread_experts

        meshes = self.meshes
        assert meshes
        meta_model.cast(model, self.dtype, self.master_dtype)
        precision = fsdp.MixedPrecisionPolicy(
            self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        offload = fsdp.CPUOffloadPolicy(self.device.type != "cpu") if self.on_host else fsdp.OffloadPolicy()
        if not model.is_native:
            for layer in model.decoder_layers():
                layer.register_forward_hook(_give_every_parameter_a_gradient)

        def shard(module: nn.Module, mesh: DeviceMesh | None) -> Any:
            sharded = fsdp.fully_shard(
                module, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=True
            )
            # A sum, not a mean: the loss is already divided by counts over all ranks.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            return sharded

        dispatchers = spread_experts(model, meshes.experts) if meshes.experts else {}
        experts = {layer: shard(each.module, meshes.expert_parameters) for layer, each in dispatchers.items()}
        layers = [shard(layer, meshes.parameters) for layer in model.decoder_layers()]
        shard(model, meshes.parameters)
        _prefetch_experts(layers, experts)
        fsdp.register_fsdp_forward_method(model, "probe_head")
        buffers = [
            (owner, *named) for owner in model.modules() for named in owner.named_buffers(recurse=False)
        ]
        model.to_empty(device="cpu" if self.on_host else self.device)
        for module, name, buffer in buffers:
            setattr(module, name, buffer.to(self.device))
        return model


def _prefetch_experts(layers: list[Any], experts: dict[Any, Any]) -> None:
    """Gather a layer's experts ahead of their use. FSDP alone would gather them only when they are due."""
    for layer, module in experts.items():
        layer.set_modules_to_forward_prefetch([module])
    for previous, layer in pairwise(layers):
        if previous in experts:
            layer.set_modules_to_backward_prefetch([previous, experts[previous]])


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.shapes = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes)


def _give_every_parameter_a_gradient(layer: nn.Module, _: object, output: Any) -> Any:
    """A forward hook that adds a zero gradient to each of a layer's parameters.

    FSDP reduces the gradients that a rank has as one buffer. An expert that got no token on one rank must
    still have a gradient there, or the ranks' buffers would not match.
    """
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return output
    first, *rest = [output] if isinstance(output, Tensor) else output
    first = _ZeroGradients.apply(first, *trained)  # type: ignore[no-untyped-call]
    return first if isinstance(output, Tensor) else type(output)([first, *rest])
