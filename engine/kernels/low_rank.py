"""A matmul by frozen weights with LoRA updates.

The output is computed as in the sampler: from the merged weights, or with quantised weights, from the weights
and the factors. The gradient comes from the factors, so no gradient of a weight's size is ever allocated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlctl.engine.kernels.matmul import concat, matmul, split_k

Dequantise = Callable[[], list[Tensor]]


class LoraFactors(NamedTuple):
    """An update that adds `scale * lora_b @ lora_a` to a weight."""

    lora_a: Tensor
    lora_b: Tensor
    scale: float


class _LoraMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        multiply: Callable[[Tensor], Tensor],
        scales: list[float | None],
        dequantise: Dequantise | None,
        *parameters: Tensor,
    ) -> Tensor:
        """`parameters` are the weights, unless they are quantised, and then the factors."""
        ctx.save_for_backward(rows if parameters else None, *parameters)
        ctx.scales, ctx.dequantise = scales, dequantise
        return multiply(rows)

    @staticmethod
    @split_k()
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, *parameters = ctx.saved_tensors
        saved_weights = 0 if ctx.dequantise else len(ctx.scales)
        weights = ctx.dequantise() if ctx.dequantise else parameters[:saved_weights]
        factors = iter(parameters[saved_weights:])
        grad_rows = grad_out @ concat(weights) if ctx.needs_input_grad[0] else None
        grad_factors: list[Tensor] = []
        sizes = [len(weight) for weight in weights]
        for grad_part, scale in zip(grad_out.split(sizes, 1), ctx.scales, strict=True):
            if scale is not None:
                lora_a, lora_b = next(factors), next(factors)
                grad_low_rank = (grad_part @ lora_b).mul_(scale)
                grad_factors += [grad_low_rank.T @ rows, grad_part.T @ (rows @ lora_a.T).mul_(scale)]
                if grad_rows is not None:
                    grad_rows.addmm_(grad_low_rank, lora_a)
        return grad_rows, None, None, None, *[None] * saved_weights, *grad_factors


def _apply(
    rows: Tensor,
    multiply: Callable[[Tensor], Tensor],
    weights: list[Tensor],
    dequantise: Dequantise | None,
    updates: list[LoraFactors | None],
) -> Tensor:
    factors = [factor for update in updates if update for factor in (update.lora_a, update.lora_b)]
    scales = [update.scale if update else None for update in updates]
    return _LoraMatmul.apply(rows, multiply, scales, dequantise, *weights, *factors)  # type: ignore[no-untyped-call, no-any-return]


def lora_matmul(
    rows: Tensor,
    tiled: bool,
    merged: list[Tensor],
    biases: list[Tensor],
    weights: list[Tensor],
    updates: list[LoraFactors | None],
) -> Tensor:
    """Multiply by `merged`, the weights plus their updates. The backward pass does not keep `merged`."""
    return _apply(rows, partial(matmul, weights=merged, biases=biases, tiled=tiled), weights, None, updates)


def qlora_matmul(
    rows: Tensor, tiled: bool, dequantise: Dequantise, biases: list[Tensor], updates: list[LoraFactors | None]
) -> Tensor:
    """Multiply by quantised weights, and add their updates. Each pass dequantises them, and keeps nothing."""

    def multiply(rows: Tensor) -> Tensor:
        weights = dequantise()
        out = matmul(rows, weights, biases, tiled)
        parts = out.split([len(weight) for weight in weights], 1)
        if adapted := [(part, update) for part, update in zip(parts, updates, strict=True) if update]:
            _add_updates(rows, adapted)
        return out

    return _apply(rows, multiply, [], dequantise, updates)


def _add_updates(rows: Tensor, adapted: list[tuple[Tensor, LoraFactors]]) -> None:
    """Add each update's output to its columns of the result. Fixed tiles make this batch-invariant."""
    lora_a = concat([update.lora_a for _, update in adapted])
    ranks = [len(update.lora_a) for _, update in adapted]
    if rows.is_cuda and rows.dtype == torch.bfloat16:
        from rlctl.engine.kernels import triton_low_rank

        low_ranks = triton_low_rank.down(rows, lora_a).split(ranks, 1)
        for (part, update), low_rank in zip(adapted, low_ranks, strict=True):
            triton_low_rank.add_up(part, low_rank, update.lora_b, update.scale)
        return
    low_ranks = matmul(rows, [lora_a], [], tiled=rows.is_cpu).split(ranks, 1)
    for (part, update), low_rank in zip(adapted, low_ranks, strict=True):
        part.add_(matmul(low_rank * update.scale, [update.lora_b], [], tiled=rows.is_cpu))
