"""The router and the experts in Triton, with the interface of `torch_ops.py`.

The backward pass keeps the input and the rows of the experts' width. It keeps nothing that has the hidden
size for each (token, k) pair: the kernels gather those rows as they read them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlctl.engine.kernels.moe.inputs import ExpertWeights
from rlctl.engine.kernels.moe.triton_combine import combine, weights_backward
from rlctl.engine.kernels.moe.triton_groups import Groups, group
from rlctl.engine.kernels.moe.triton_matmul import grouped_matmul, grouped_outer
from rlctl.engine.kernels.moe.triton_router import route, router_logits

__all__ = ["combine", "experts", "route", "router_logits"]

_BIAS_COLUMNS = 16  # a bias's gradient is a matmul by one column, repeated to the narrowest tile


class _Rows(NamedTuple):
    """The rows `values[gather]`, which are never built. If `gather` is None, the rows are `values`."""

    values: Tensor
    gather: Tensor | None = None


class _LinearBackward:
    """The gradients of one linear layer of every expert, given the gradient of its output."""

    def __init__(self, grad: _Rows, saved: Sequence[Tensor], scale: float | None) -> None:
        self._weight, self._bias, lora_a, lora_b, *groups = saved
        self._grad, self._scale = grad, scale
        self.groups = Groups(*groups)
        if scale is not None:
            # peft's `lora_b` has the experts as its last dimension, which no kernel could read quickly.
            self._lora_a = lora_a.contiguous()
            self._grad_low_rank = self._project(grad, lora_b.mT.contiguous(), scale)

    def _project(self, rows: _Rows, factor: Tensor, scale: float) -> Tensor:
        return grouped_matmul(rows.values, factor, self.groups, gather=rows.gather).mul_(scale)

    def _outer(self, left: _Rows, right: _Rows, out: Tensor | None = None) -> Tensor:
        return grouped_outer(
            left.values,
            right.values,
            self.groups,
            left_gather=left.gather,
            right_gather=right.gather,
            out=out,
        )

    def input_gradient(self) -> Tensor:
        update = None if self._scale is None else (self._grad_low_rank, self._lora_a)
        grad, gather = self._grad
        return grouped_matmul(grad, self._weight.mT, self.groups, update=update, gather=gather)

    def parameter_gradients(
        self, rows: _Rows, row_weights: Tensor | None, needs: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of `ExpertWeights.parameters()`. `row_weights` multiply each row's output."""
        needs_weight, needs_bias, needs_a, needs_b = needs
        grad_weight = grad_bias = grad_a = grad_b = None
        if row_weights is not None:
            rows = _Rows(rows.values * row_weights)
        if needs_weight:
            grad_weight = self._outer(self._grad, rows, torch.empty_like(self._weight))
        if needs_bias:
            ones = rows.values.new_ones(len(self.groups.pairs), _BIAS_COLUMNS)
            grad_bias = self._outer(self._grad, _Rows(ones if row_weights is None else ones * row_weights))[
                ..., 0
            ]
        if needs_a:
            grad_a = self._outer(rows, _Rows(self._grad_low_rank)).mT
        if needs_b:
            assert self._scale is not None
            grad_b = self._outer(self._grad, _Rows(self._project(rows, self._lora_a, self._scale)))
        return grad_weight, grad_bias, grad_a, grad_b


class _GateUp(torch.autograd.Function):
    """Maps [tokens, hidden] to [rows, 2 * width], where the rows are sorted by expert."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: Groups, layer: ExpertWeights, *parameters: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[3:]) else None, *parameters, *groups)
        ctx.scale = layer.lora.scale if layer.lora else None
        return grouped_matmul(x, layer.forward_weight, groups, bias=layer.bias, gather=groups.tokens)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        linear = _LinearBackward(_Rows(grad_out.contiguous()), saved, ctx.scale)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = combine(linear.input_gradient(), linear.groups.rows, None)
        if x is None:
            return grad_x, *[None] * 6
        rows = _Rows(x, linear.groups.tokens)
        return grad_x, None, None, *linear.parameter_gradients(rows, None, ctx.needs_input_grad[3:])


class _DownAndCombine(torch.autograd.Function):
    """Maps [rows, width] to [tokens, hidden]."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor,
        chosen: Tensor,
        groups: Groups,
        layer: ExpertWeights,
        *parameters: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(rows, weights, chosen, *parameters, *groups)
        ctx.scale = layer.lora.scale if layer.lora else None
        outputs = grouped_matmul(rows, layer.forward_weight, groups, bias=layer.bias)
        return combine(outputs, groups.rows, weights)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, chosen, *saved = ctx.saved_tensors
        _, bias, _, _, *tensors = saved
        grad_out, groups = grad_out.contiguous(), Groups(*tensors)
        linear = _LinearBackward(_Rows(grad_out, groups.tokens), saved, ctx.scale)
        grad_rows = linear.input_gradient()
        grad_weights = weights_backward(rows, grad_rows, grad_out, bias, chosen, weights, groups)
        if not any(ctx.needs_input_grad[5:]):
            return grad_rows, grad_weights, *[None] * 7
        row_weights = weights.flatten().index_select(0, groups.pairs).to(rows.dtype)[:, None]
        grad_parameters = linear.parameter_gradients(_Rows(rows), row_weights, ctx.needs_input_grad[5:])
        return grad_rows, grad_weights, None, None, None, *grad_parameters


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the weighted sum of each token's experts, as `torch_ops.experts` does."""
    chosen, weights = chosen.contiguous(), weights.contiguous()
    groups = group(chosen, len(gate_up.weight))
    rows = activation(_GateUp.apply(x.contiguous(), groups, gate_up, *gate_up.parameters()))  # type: ignore[no-untyped-call]
    return _DownAndCombine.apply(rows.contiguous(), weights, chosen, groups, down, *down.parameters())  # type: ignore[no-untyped-call, no-any-return]
