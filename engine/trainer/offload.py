"""Offloads tensors to host memory. On a CPU the same copies are made, so that tests cover them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


def on_host(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a host tensor. It is pinned if `device` is an accelerator, which then copies much faster."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")


class _Offloaded(NamedTuple):
    flat: Tensor
    shape: torch.Size
    strides: tuple[int, ...]


def activations_on_host(device: torch.device) -> saved_tensors_hooks:
    """Return a context in which autograd saves activations to the host.

    torch's `save_on_cpu` would offload the weights too, and would change strides, on which the kernels
    depend.
    """

    def pack(tensor: Tensor) -> Tensor | _Offloaded:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or tensor.device != device or tensor.numel() <= 1:
            return tensor.detach()
        length = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        flat = tensor.detach().as_strided((length,), (1,))
        copy = on_host(flat.shape, flat.dtype, device).copy_(flat, non_blocking=True)
        return _Offloaded(copy, tensor.shape, tensor.stride())

    def unpack(saved: Tensor | _Offloaded) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        return saved.flat.to(device, non_blocking=True).as_strided(saved.shape, saved.strides)

    return saved_tensors_hooks(pack, unpack)


def move(model: nn.Module, device: torch.device) -> None:
    """Move a frozen model's parameters. CUDA graphs that hold their addresses become invalid."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, copy=True)
