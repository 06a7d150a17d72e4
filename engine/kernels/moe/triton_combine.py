"""The weighted sum of each token's experts in Triton, and the gradient of the routing weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.moe.triton_groups import Groups
from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

CONFIGS = {"combine": {"BLOCK": 1024, "num_warps": 4}, "backward": {"BLOCK": 256, "num_warps": 1}}


@DependentLaunch
@triton.jit
def _combine_kernel(
    outputs: tl.tensor, rows: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + k).to(tl.int64)
        output = tl.load(outputs + row * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
        if weights is not None:
            output *= tl.load(weights + token * TOP_K + k)
        total += output
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty), column < HIDDEN)


def combine(outputs: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    config = CONFIGS["combine"]
    tokens, top_k = rows.shape
    hidden = outputs.shape[1]
    out = outputs.new_empty(tokens, hidden)
    _combine_kernel[(tokens, triton.cdiv(hidden, config["BLOCK"]))](
        outputs, rows, weights, out, top_k, hidden, **config
    )
    return out


@triton.jit
def _weights_backward_kernel(
    rows: tl.tensor, grad_rows: tl.tensor, grad_out: tl.tensor, bias: tl.tensor, chosen: tl.tensor,
    weights: tl.tensor, pairs: tl.tensor, grad_weights: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    pair = tl.load(pairs + row).to(tl.int64)
    weight = tl.load(weights + pair)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        valid, offsets = column < WIDTH, row * WIDTH + column
        grad = tl.load(grad_rows + offsets, valid, 0.0).to(tl.float32)
        products += grad * tl.load(rows + offsets, valid, 0.0).to(tl.float32)
        tl.store(grad_rows + offsets, (grad * weight).to(grad_rows.dtype.element_ty), valid)
    if bias is not None:
        expert = tl.load(chosen + pair)
        for start in range(0, HIDDEN, BLOCK):
            column = start + tl.arange(0, BLOCK)
            grad = tl.load(grad_out + pair // TOP_K * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
            products += grad * tl.load(bias + expert * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    tl.store(grad_weights + pair, tl.sum(products))


def weights_backward(
    rows: Tensor,
    grad_rows: Tensor,
    grad_out: Tensor,
    bias: Tensor | None,
    chosen: Tensor,
    weights: Tensor,
    groups: Groups,
) -> Tensor:
    """Return the gradient of the routing weights, and multiply `grad_rows` by those weights in place.

    `rows` is the down projection's input, and `grad_rows` is its gradient if every routing weight were 1. As
    `grad_out . (W @ row + bias) = (grad_out @ W) . row + grad_out . bias`, no expert's output is needed.
    """
    grad_weights = torch.empty_like(weights)
    _weights_backward_kernel[(len(rows),)](
        rows, grad_rows, grad_out, None if bias is None else bias.contiguous(), chosen, weights, groups.pairs,
        grad_weights, weights.shape[1], rows.shape[1], grad_out.shape[1], **CONFIGS["backward"],
    )  # fmt: skip
    return grad_weights
