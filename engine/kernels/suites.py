"""The two suites of native kernels, in plain torch and in Triton, behind one interface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from rlctl.engine.kernels import attention, rowwise
from rlctl.engine.kernels.packing import Packing


@dataclass(frozen=True)
class Kernels:
    """The operations of a decoder layer. `rowwise.py` and `attention.py` document them."""

    fused_add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    rope: Callable[[Tensor, int, Tensor, Tensor, list[Tensor], float], Tensor]
    swiglu: Callable[[Tensor], Tensor]
    store_kv: Callable[[Tensor, int, Tensor, Tensor, Tensor], None]
    decode: Callable[[Tensor, int, Tensor, Tensor, Tensor], Tensor]
    extend: Callable[[Tensor, int, Tensor, Tensor, Packing], Tensor]
    prefill: Callable[[Tensor, int, Packing], Tensor]
    train: Callable[[Tensor, int, Packing], Tensor]


def torch_kernels(*, exact: bool) -> Kernels:
    """Prefill always has the bits of decoding, so that preemption does not change a completion."""
    return Kernels(
        rowwise.fused_add_rms_norm,
        rowwise.rope,
        rowwise.swiglu,
        attention.store_kv,
        decode=attention.paged_decode,
        extend=attention.paged_extend,
        prefill=attention.packed_exact,
        train=attention.packed_exact if exact else attention.packed,
    )


def triton_kernels(*, exact: bool) -> Kernels:
    from rlctl.engine.kernels import triton_attention, triton_rope, triton_rowwise

    return Kernels(
        triton_rowwise.fused_add_rms_norm,
        triton_rope.rope,
        triton_rowwise.swiglu,
        triton_attention.store_kv,
        decode=partial(triton_attention.paged_decode, exact=exact),
        extend=triton_attention.paged_extend,
        prefill=triton_attention.packed,
        train=triton_attention.packed,
    )
