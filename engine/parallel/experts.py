"""Expert parallelism: each rank holds some of a layer's experts, and tokens reach them by all-to-all.

An expert's output comes back unweighted, and the token's own rank adds the outputs in routing order with the
kernel that a single rank uses. So the result has a single rank's bits.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from rlctl.engine.kernels.suites import MoeKernels
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layers.feed_forwards import MixtureOfExperts
from rlctl.engine.parallel.collectives import all_to_all, exchange


def spread_experts(model: LanguageModel, mesh: DeviceMesh) -> dict[nn.Module, "ExpertParallel"]:
    """Leave each rank of `mesh` its share of a meta-device model's experts, as DTensors.

    Return the dispatcher of each MoE layer, in order. Every forward pass then needs all ranks of the mesh.
    """
    layers = [layer for layer in model.decoder_layers() if isinstance(layer.feed_forward, MixtureOfExperts)]
    return {layer: ExpertParallel(layer.feed_forward, model.kernels.moe, mesh) for layer in layers}  # type: ignore[arg-type]


class ExpertParallel:
    """Runs one layer's experts on the ranks that hold them."""

    def __init__(self, moe: MixtureOfExperts, kernels: MoeKernels, mesh: DeviceMesh) -> None:
        self.module = moe.base_experts
        """transformers' module of experts. Its forward pass is replaced, so that FSDP can hook into it."""
        self._moe, self._kernels, self._group, self._ranks = moe, kernels, mesh.get_group(), mesh.size()
        self._held = moe.count // self._ranks
        for name, parameter in list(self.module.named_parameters()):
            local = parameter.new_empty(self._held, *parameter.shape[1:])
            spread = DTensor.from_local(local, mesh, [Shard(0)])
            setattr(self.module, name, nn.Parameter(spread, parameter.requires_grad))
        self.module.forward = self._forward
        moe.run_experts = self.module

    def serve(self, like: Tensor) -> None:
        """Run the other ranks' tokens, on a rank that has none. `like` is any [tokens, hidden] activation."""
        weights = like.new_empty(0, 1, dtype=torch.float32)
        self.module(like[:0], weights.long(), weights)

    def _forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        # `bincount` would wait for the device.
        bounds = torch.searchsorted(experts, torch.arange(self._moe.count + 1, device=x.device))
        counts = bounds.diff().view(self._ranks, self._held)
        arriving = exchange(counts, self._group)
        sent, received = torch.stack([counts, arriving]).sum(2).tolist()

        route = order, order.argsort().view_as(chosen), self._kernels
        rows = all_to_all(_Dispatch.apply(x, *route), sent, received, self._group)  # type: ignore[no-untyped-call]
        held = torch.arange(self._held, device=x.device).repeat(self._ranks)
        row_experts = held.repeat_interleave(arriving.flatten(), output_size=len(rows))
        if weights.requires_grad:
            # These ones carry the routing weights' gradient, which the experts' kernels compute without
            # saving each expert's output.
            ones = weights / weights.detach().clamp(min=torch.finfo(weights.dtype).tiny)
            ones = all_to_all(ones.flatten().index_select(0, order), sent, received, self._group)
        else:
            ones = weights.new_ones(len(rows))
        outputs = all_to_all(self._run_held(rows, row_experts, ones), received, sent, self._group)
        return _Combine.apply(outputs, weights.detach().contiguous(), *route)  # type: ignore[no-untyped-call, no-any-return]

    def _run_held(self, rows: Tensor, experts: Tensor, ones: Tensor) -> Tensor:
        """A rank that got no row runs a row of zeros, since FSDP needs a gradient on every rank."""
        if len(rows):
            return self._moe.local_experts(rows, experts[:, None], ones[:, None])
        padded = (torch.cat([empty, empty.new_zeros(1, *empty.shape[1:])]) for empty in (rows, experts, ones))
        return self._run_held(*padded)[:0]


class _Dispatch(torch.autograd.Function):
    """Copies each token once for each of its experts, sorted by expert.

    `order` has each sorted row's `token * top_k + k`, and `rows` is its inverse, as [tokens, top_k].
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, rows: Tensor, kernels: MoeKernels) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.kernels = kernels
        return x.index_select(0, order // rows.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.kernels.combine(grad_out.contiguous(), *ctx.saved_tensors, None), None, None, None


class _Combine(torch.autograd.Function):
    """Adds each token's sorted rows, times their routing weights. The weights get no gradient here."""

    @staticmethod
    def forward(
        ctx: Any, outputs: Tensor, weights: Tensor, order: Tensor, rows: Tensor, kernels: MoeKernels
    ) -> Tensor:
        ctx.save_for_backward(weights, order)
        return kernels.combine(outputs, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        weights, order = ctx.saved_tensors
        grad_outputs = grad_out.index_select(0, order // weights.shape[1])
        return grad_outputs.mul_(weights.flatten()[order, None]), None, None, None, None
