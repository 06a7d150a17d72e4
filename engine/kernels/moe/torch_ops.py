"""The router and the experts in plain torch. Every matmul of the forward pass uses tiles of a fixed shape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlctl.engine.kernels.matmul import matmul
from rlctl.engine.kernels.moe.inputs import ExpertWeights, Routing


class _RouterLogits(torch.autograd.Function):
    """Multiplies in float32, and saves the inputs in their own dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        biases = [] if bias is None else [bias.float()]
        return matmul(x.float().contiguous(), [weight.float()], biases, tiled=True)

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            grad_logits @ weight.float() if needs_x else None,
            grad_logits.T @ x.float() if needs_weight else None,
            grad_logits.sum(0) if needs_bias else None,
        )


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer with a float32 result, which is batch-invariant for any number of outputs."""
    return _RouterLogits.apply(x, weight, bias)  # type: ignore[no-untyped-call, no-any-return]


def route(x: Tensor, weight: Tensor, bias: Tensor | None, top_k: int, normalize: bool) -> Routing:
    """Choose each token's `top_k` experts.

    With `normalize`, their weights are the softmax of the chosen logits. Otherwise the weights are their
    entries in the softmax of all logits.
    """
    logits = router_logits(x, weight, bias)
    # `topk` does not say how it breaks ties.
    chosen = logits.detach().argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
    weights = logits.gather(1, chosen).softmax(1) if normalize else logits.softmax(1).gather(1, chosen)
    return Routing(chosen, weights, logits)


class _GroupedLinear(torch.autograd.Function):
    """Applies each expert's linear layer to its own rows. `counts` has the number of rows of each expert."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, counts: list[int], layer: ExpertWeights, *parameters: Tensor | None
    ) -> Tensor:
        weight, _, lora_a, lora_b = parameters
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[3:]) else None, weight, lora_a, lora_b)
        ctx.counts = counts
        ctx.scale = layer.lora.scale if layer.lora else None
        outputs = []
        for expert, group in enumerate(rows.split(counts)):
            if len(group):
                biases = [] if layer.bias is None else [layer.bias[expert]]
                # A BLAS library may sum in another order if the rows are aligned differently, hence the copy.
                outputs.append(matmul(group.clone(), [layer.forward_weight[expert]], biases, tiled=True))
        return torch.cat(outputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, lora_a, lora_b = ctx.saved_tensors
        needs_rows, _, _, needs_weight, needs_bias, *needs_factors = ctx.needs_input_grad
        grad_rows = grad_out.new_empty(len(grad_out), weight.shape[2]) if needs_rows else None
        grad_weight = torch.zeros_like(weight) if needs_weight else None
        grad_bias = weight.new_zeros(weight.shape[:2]) if needs_bias else None
        grad_a = torch.zeros_like(lora_a) if needs_factors[0] else None
        grad_b = torch.zeros_like(lora_b) if needs_factors[1] else None
        end = 0
        for expert, count in enumerate(ctx.counts):
            if not count:
                continue
            group = slice(end, end + count)
            end += count
            grad = grad_out[group]
            if grad_rows is not None:
                grad_rows[group] = grad @ weight[expert]
            if grad_weight is not None:
                grad_weight[expert] = grad.T @ rows[group]
            if grad_bias is not None:
                grad_bias[expert] = grad.sum(0)
            if lora_a is None:
                continue
            grad_low_rank = (grad @ lora_b[expert]).mul_(ctx.scale)
            if grad_rows is not None:
                grad_rows[group].addmm_(grad_low_rank, lora_a[expert])
            if grad_a is not None:
                grad_a[expert] = grad_low_rank.T @ rows[group]
            if grad_b is not None:
                grad_b[expert] = grad.T @ (rows[group] @ lora_a[expert].T).mul_(ctx.scale)
        return grad_rows, None, None, grad_weight, grad_bias, grad_a, grad_b


def _grouped_linear(rows: Tensor, counts: list[int], layer: ExpertWeights) -> Tensor:
    return _GroupedLinear.apply(rows, counts, layer, *layer.parameters())  # type: ignore[no-untyped-call, no-any-return]


def combine(outputs: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """Sum each token's `rows` of `outputs`, times their `weights` if given, in order and in float32."""
    by_token = outputs.index_select(0, rows.flatten()).unflatten(0, rows.shape)
    total = outputs.new_zeros(len(rows), outputs.shape[1], dtype=torch.float32)
    for k, output in enumerate(by_token.unbind(1)):
        total = total + (output if weights is None else output * weights[:, k, None])
    return total.to(outputs.dtype)


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the weighted sum of each token's experts, added in routing order and in float32.

    `chosen` and `weights` are those of a `Routing`. `activation` is a batch-invariant GLU, from
    [rows, 2 * width] to [rows, width].
    """
    pairs = chosen.flatten().cpu()
    counts = pairs.bincount(minlength=len(gate_up.weight)).tolist()
    order = pairs.argsort(stable=True)
    # Both selections are permutations, so their backward passes add nothing in an arbitrary order.
    rows = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1).index_select(0, order.to(x.device))
    rows = _grouped_linear(activation(_grouped_linear(rows, counts, gate_up)), counts, down)
    return combine(rows, order.argsort().view_as(chosen).to(x.device), weights)
