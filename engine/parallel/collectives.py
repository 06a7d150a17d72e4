"""The collectives that move activations. torch's differentiable versions are private or deprecated."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.reverse = received, sent, group
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(grad_out, *ctx.reverse), None, None, None


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send `sent[i]` consecutive rows to rank i, and return the `received[i]` rows of each rank in order."""
    return _AllToAll.apply(rows, sent, received, group)  # type: ignore[no-untyped-call, no-any-return]


def exchange(blocks: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Send `blocks[i]` to rank i, and return the block that each rank sent here."""
    ones = [1] * len(blocks)
    return all_to_all(blocks, ones, ones, group)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = values.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return grad_out, None


def all_reduce(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sum over the ranks, which must all compute the same loss from the sum.

    The backward pass sends nothing, so that loss counts once, and not once for each rank.
    """
    return _AllReduce.apply(values, group)  # type: ignore[no-untyped-call, no-any-return]


def broadcast(tensor: Tensor | None, source: int, group: dist.ProcessGroup, device: torch.device) -> Tensor:
    """Return the `tensor` of the group's rank `source`. The other ranks pass None."""
    layout: list[Any] = [None, None] if tensor is None else [tensor.shape, tensor.dtype]
    dist.broadcast_object_list(layout, group=group, device=torch.device("cpu"), group_src=source)
    tensor = torch.empty(layout[0], dtype=layout[1], device=device) if tensor is None else tensor.contiguous()
    dist.broadcast(tensor, group=group, group_src=source)
    return tensor
