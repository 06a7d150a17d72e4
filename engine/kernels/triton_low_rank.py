"""The two thin matmuls of a LoRA update that is not merged. Fixed tiles make them batch-invariant."""

import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.triton_target import FitsSharedMemory

CONFIGS = {
    "down": {"BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 256, "num_warps": 4, "num_stages": 4},
    "up": {"BLOCK_M": 32, "BLOCK_N": 128, "BLOCK_K": 16, "num_warps": 4, "num_stages": 1},
}


@FitsSharedMemory
@triton.jit(do_not_specialize=["rows"])
def _thin_matmul_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, scale: tl.tensor, rows: tl.tensor, x_stride: tl.tensor,
    out_stride: tl.tensor, N: tl.constexpr, K: tl.constexpr, ADDS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x_tile = tl.load(x + m * x_stride + k[None, :], (m < rows) & (k[None, :] < K), 0.0)
        weight_tile = tl.load(weight + n * K + k[:, None], (n < N) & (k[:, None] < K), 0.0)
        total = tl.dot(x_tile, weight_tile, total)
    target, valid = out + m * out_stride + n, (m < rows) & (n < N)
    if ADDS:
        total = tl.fma(total, scale, tl.load(target, valid, 0.0).to(tl.float32))
    tl.store(target, total.to(out.dtype.element_ty), valid)


def _launch(kind: str, x: Tensor, weight: Tensor, out: Tensor, scale: float) -> None:
    config = CONFIGS[kind]
    grid = triton.cdiv(len(x), config["BLOCK_M"]), triton.cdiv(len(weight), config["BLOCK_N"])
    _thin_matmul_kernel[grid](
        x, weight.contiguous(), out, float(scale), len(x), x.stride(0), out.stride(0), *weight.shape,
        kind == "up", **config,
    )  # fmt: skip


def down(rows: Tensor, lora_a: Tensor) -> Tensor:
    """Return `rows @ lora_a.T`."""
    low_rank = rows.new_empty(len(rows), len(lora_a))
    _launch("down", rows.contiguous(), lora_a, low_rank, 1.0)
    return low_rank


def add_up(out: Tensor, low_rank: Tensor, lora_b: Tensor, scale: float) -> None:
    """Add `scale * low_rank @ lora_b.T` to `out`. Both of those may be a range of a matrix's columns."""
    _launch("up", low_rank, lora_b, out, scale)
