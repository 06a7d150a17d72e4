"""Merges LoRA updates into a stack of experts' weights in Triton, in one pass over the weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

CONFIGS = {"merge": {"BLOCK_M": 64, "BLOCK_N": 128, "num_warps": 4, "num_stages": 1}}


@triton.jit
def _merge_kernel(
    weight: tl.tensor, left: tl.tensor, right: tl.tensor, out: tl.tensor, scale: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2).to(tl.int64)
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    valid, offsets = (m < M) & (n < N), (expert * M + m) * N + n
    base = tl.load(weight + offsets, valid, 0.0)
    update = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, RANK, 16):
        k = start + tl.arange(0, 16)
        left_tile = tl.load(left + (expert * M + m) * RANK + k[None, :], (m < M) & (k[None, :] < RANK), 0.0)
        right_tile = tl.load(right + (expert * RANK + k[:, None]) * N + n, (n < N) & (k[:, None] < RANK), 0.0)
        update = tl.dot(left_tile, right_tile, update)
    tl.store(out + offsets, (base.to(tl.float32) + update * scale).to(out.dtype.element_ty), valid)


def merge(weight: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Return `weight + scale * left @ right` for each expert, rounded once. This is not differentiable."""
    config = CONFIGS["merge"]
    experts, height, width = weight.shape
    out = torch.empty_like(weight, memory_format=torch.contiguous_format)
    grid = triton.cdiv(width, config["BLOCK_N"]), triton.cdiv(height, config["BLOCK_M"]), experts
    _merge_kernel[grid](
        weight.contiguous(), left.contiguous(), right.contiguous(), out, float(scale),
        height, width, left.shape[2], **config,
    )  # fmt: skip
    return out
