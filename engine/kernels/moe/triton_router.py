"""The router in Triton. Every batch size runs the same compiled kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.moe.inputs import Routing
from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

CONFIGS = {"logits": {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 128, "num_warps": 4, "num_stages": 4}}


@DependentLaunch
@triton.jit(do_not_specialize=["tokens"])
def _logits_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, logits: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    column_tiles: tl.constexpr = (EXPERTS + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // column_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    expert = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, HIDDEN, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + token * HIDDEN + k[None, :], (token < tokens) & (k[None, :] < HIDDEN), 0.0)
        right = tl.load(
            weight + expert * HIDDEN + k[:, None], (expert < EXPERTS) & (k[:, None] < HIDDEN), 0.0
        )
        total = tl.dot(left, right, total)
    if bias is not None:
        total += tl.load(bias + expert, expert < EXPERTS, 0.0).to(tl.float32)
    tl.store(logits + token * EXPERTS + expert, total, (token < tokens) & (expert < EXPERTS))


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        config = CONFIGS["logits"]
        logits = x.new_empty(len(x), len(weight), dtype=torch.float32)
        tiles = triton.cdiv(len(x), config["BLOCK_M"]) * triton.cdiv(len(weight), config["BLOCK_N"])
        _logits_kernel[(tiles,)](x, weight, bias, logits, len(x), *weight.shape, **config)
        return logits

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rounded = grad_logits.to(weight.dtype)
        return (
            rounded @ weight if needs_x else None,
            rounded.T @ x if needs_weight else None,
            grad_logits.sum(0) if needs_bias else None,
        )


@triton.jit
def _softmax(logits: tl.tensor, included: tl.tensor) -> tl.tensor:
    logits = tl.where(included, logits, float("-inf"))
    exponentials = tl.exp(logits - tl.max(logits))
    return exponentials / tl.sum(exponentials)


@DependentLaunch
@triton.jit
def _top_k_kernel(
    logits: tl.tensor, chosen: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    valid = expert < EXPERTS
    row = tl.load(logits + token * EXPERTS + expert, valid, 0.0)
    # A NaN ranks first, so that the token gets real experts, and weights that are NaN.
    score = tl.where(row == row, row, float("inf"))
    rank = tl.full([BLOCK], TOP_K, tl.int32)
    for k in range(TOP_K):
        remaining = valid & (rank == TOP_K)
        best = tl.max(tl.where(remaining, score, float("-inf")))
        first = tl.min(tl.where(remaining & (score == best), expert, BLOCK))
        rank = tl.where(expert == first, k, rank)
    is_chosen = rank < TOP_K
    tl.store(chosen + token * TOP_K + rank, expert, is_chosen)
    tl.store(weights + token * TOP_K + rank, _softmax(row, is_chosen if NORMALIZE else valid), is_chosen)


@triton.jit
def _top_k_backward_kernel(
    logits: tl.tensor, chosen: tl.tensor, grad_weights: tl.tensor, grad_logits: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    valid = expert < EXPERTS
    is_chosen, grad = expert < 0, tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(TOP_K):
        matches = expert == tl.load(chosen + token * TOP_K + k)
        grad = tl.where(matches, tl.load(grad_weights + token * TOP_K + k), grad)
        is_chosen |= matches
    row = tl.load(logits + token * EXPERTS + expert, valid, 0.0)
    probabilities = _softmax(row, is_chosen if NORMALIZE else valid)
    gradient = probabilities * (grad - tl.sum(probabilities * grad))
    tl.store(grad_logits + token * EXPERTS + expert, gradient, valid)


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        chosen, weights = logits.new_empty(tokens, top_k, dtype=torch.int64), logits.new_empty(tokens, top_k)
        ctx.constants = experts, top_k, normalize, triton.next_power_of_2(experts)
        _top_k_kernel[(tokens,)](logits, chosen, weights, *ctx.constants, num_warps=1)
        ctx.save_for_backward(logits, chosen)
        ctx.mark_non_differentiable(chosen)
        return chosen, weights

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        logits, chosen = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        _top_k_backward_kernel[(len(logits),)](
            logits, chosen, grad_weights.contiguous(), grad_logits, *ctx.constants, num_warps=1
        )
        return grad_logits, None, None


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Logits.apply(x.contiguous(), weight.contiguous(), bias)  # type: ignore[no-untyped-call, no-any-return]


def route(x: Tensor, weight: Tensor, bias: Tensor | None, top_k: int, normalize: bool) -> Routing:
    """Choose each token's `top_k` experts, as `torch_ops.route` does."""
    logits = router_logits(x, weight, bias)
    chosen, weights = _TopK.apply(logits, top_k, normalize)  # type: ignore[no-untyped-call]
    return Routing(chosen, weights, logits)
