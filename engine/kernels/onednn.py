"""oneDNN's float32 matmul, which takes the place of MKL's on a CPU with AVX2 and no AVX-512.

MKL packs the weight into blocks in every call, which takes a third of the time for 32 rows. oneDNN accepts a
weight that is already packed. Its AVX2 kernel sums in one order, for any number of rows or threads and for
both forms of the weight. `matmul.is_batch_invariant` checks that.
"""

from functools import cache

import torch
from torch import Tensor

MAX_PACKED_ROWS = 128  # with more rows, packing is a small part of a call
_MIN_WEIGHTS = 2**18  # a call to oneDNN has more overhead than one to MKL


@cache
def _has_avx2_kernel() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"


def serves(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _MIN_WEIGHTS
        and _has_avx2_kernel()
    )


def pack(weight: Tensor) -> Tensor:
    """Return a copy of a weight in the kernel's blocked layout, which only `linear` can read."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), MAX_PACKED_ROWS)
    return packed


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return out
