"""Giving a hollow model its memory: whole on the device, or sharded over the ranks by FSDP2."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlctl.engine.models import meta_model
from rlctl.engine.models.language_model import LanguageModel


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    """What models compute in, and frozen weights are held in."""
    master_dtype: torch.dtype = torch.float32
    on_host: bool = False
    """Whether shards stay in host memory, from where each layer is fetched for its turn."""

    def whole(self, model: LanguageModel) -> LanguageModel:
        meta_model.cast(model, self.dtype, self.master_dtype)
        meta_model.allocate(model, self.device)
        return model

    def frozen(self, model: LanguageModel) -> LanguageModel:
        """Whole, for sampling or teaching."""
        self.whole(model.requires_grad_(False)).lay_out()
        return model

    def sharded(self, model: LanguageModel) -> LanguageModel:
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import DeviceMesh

        meta_model.cast(model, self.dtype, self.master_dtype)
        # On a GPU host, `init_device_mesh` makes a new group for each CPU model. DTensor's caches take all
        # those meshes for equal, and would hand one model the group of another, which may be gone.
        assert dist.group.WORLD
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)
        precision = fsdp.MixedPrecisionPolicy(
            self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        home = fsdp.CPUOffloadPolicy(self.device.type != "cpu") if self.on_host else fsdp.OffloadPolicy()
        for layer in () if model.is_native else model.layers():
            layer.register_forward_hook(_reach_every_parameter)
        for module in [*reversed(model.layers()), model]:
            sharded = fsdp.fully_shard(
                module, mesh=mesh, mp_policy=precision, offload_policy=home, reshard_after_forward=True
            )
            # A sum, not a mean: the loss is already divided by counts over all ranks.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        fsdp.register_fsdp_forward_method(model, "probe_head")
        buffers = [(one, *named) for one in model.modules() for named in one.named_buffers(recurse=False)]
        model.to_empty(device="cpu" if self.on_host else self.device)
        for module, name, buffer in buffers:
            setattr(module, name, buffer.to(self.device))
        return model


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.shapes = [(one.shape, one.dtype) for one in parameters]
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes)


def _reach_every_parameter(layer: nn.Module, _: object, output: Any) -> Any:
    """FSDP reduces the gradients that a rank has, as one buffer. An expert that got no token on one rank must
    still have a gradient there, or the ranks' buffers would not match."""
    trained = [one for one in layer.parameters() if one.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return output
    first, *rest = [output] if isinstance(output, Tensor) else output
    first = _Reach.apply(first, *trained)  # type: ignore[no-untyped-call]
    return first if isinstance(output, Tensor) else type(output)([first, *rest])
