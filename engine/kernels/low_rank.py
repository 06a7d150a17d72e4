"""A matmul by frozen weights with LoRA updates.

The output comes from the merged weights, as in the sampler. The gradient comes from the factors, so no
gradient of a weight's size is ever allocated.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlctl.engine.kernels.matmul import concat, matmul, split_k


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
        merged: tuple[list[Tensor], list[Tensor], bool],
        scales: list[float | None],
        dequantise: Callable[[], list[Tensor]] | None,
        *parameters: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(rows if parameters else None, *parameters)
        ctx.scales, ctx.dequantise = scales, dequantise
        return matmul(rows, *merged)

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


def lora_matmul(
    rows: Tensor,
    tiled: bool,
    merged: list[Tensor],
    biases: list[Tensor],
    weights: list[Tensor] | Callable[[], list[Tensor]],
    updates: list[LoraFactors | None],
) -> Tensor:
    """Multiply by `merged`, the weights plus their updates. The backward pass does not keep `merged`.

    Quantised `weights` are given as a function that dequantises them, which the backward pass calls.
    """
    factors = [factor for update in updates if update for factor in (update.lora_a, update.lora_b)]
    scales = [update.scale if update else None for update in updates]
    dequantise, saved = (weights, []) if callable(weights) else (None, weights)
    return _LoraMatmul.apply(rows, (merged, biases, tiled), scales, dequantise, *saved, *factors)  # type: ignore[no-untyped-call, no-any-return]
