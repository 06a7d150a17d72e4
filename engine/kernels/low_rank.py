"""A product by frozen weights with low-rank updates. Its value comes from the merged weights, and its
gradient from the factors, so no gradient of a weight's size is ever made."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlctl.engine.kernels.matmul import joined, matmul


class LowRank(NamedTuple):
    """It adds `scale * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    scale: float


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        merged: tuple[list[Tensor], list[Tensor], bool],
        scales: list[float | None],
        *parameters: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(rows, *parameters)
        ctx.scales = scales
        return matmul(rows, *merged)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, *parameters = ctx.saved_tensors
        weights, factors = parameters[: len(ctx.scales)], iter(parameters[len(ctx.scales) :])
        by_rows = gradient @ joined(weights) if ctx.needs_input_grad[0] else None
        by_factors: list[Tensor] = []
        for part, scale in zip(gradient.split([*map(len, weights)], 1), ctx.scales, strict=True):
            if scale is not None:
                down, up = next(factors), next(factors)
                by_middle = (part @ up).mul_(scale)
                by_factors += [by_middle.T @ rows, part.T @ (rows @ down.T).mul_(scale)]
                if by_rows is not None:
                    by_rows.addmm_(by_middle, down)
        return by_rows, None, None, *[None] * len(weights), *by_factors


def adapted_product(
    rows: Tensor,
    tiled: bool,
    merged: list[Tensor],
    biases: list[Tensor],
    weights: list[Tensor],
    updates: list[LowRank | None],
) -> Tensor:
    """`merged` are the weights with their updates added. They are not kept for the backward pass."""
    factors = [factor for one in updates if one for factor in (one.down, one.up)]
    scales = [one.scale if one else None for one in updates]
    return _Adapted.apply(rows, (merged, biases, tiled), scales, *weights, *factors)  # type: ignore[no-untyped-call, no-any-return]
