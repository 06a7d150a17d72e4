"""The kernels that a model on the tuned path computes with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from rlctl.engine.kernels import attention, rowwise
from rlctl.engine.kernels.packing import Packing


@dataclass(frozen=True)
class Kernels:
    """`rowwise.py` and `attention.py` say what each does."""

    fused_add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    rotate: Callable[[Tensor, int, Tensor, Tensor, list[Tensor], float], Tensor]
    gate: Callable[[Tensor], Tensor]
    store: Callable[[Tensor, int, Tensor, Tensor, Tensor], None]
    decode: Callable[[Tensor, int, Tensor, Tensor, Tensor], Tensor]
    extend: Callable[[Tensor, int, Tensor, Tensor, Packing], Tensor]
    prefill: Callable[[Tensor, int, Packing], Tensor]
    train: Callable[[Tensor, int, Packing], Tensor]


def torch_kernels(*, exact: bool) -> Kernels:
    """Prefill always has the bits of decoding, so that a reply is the same if it had to be recomputed."""
    return Kernels(
        rowwise.fused_add_rms_norm,
        rowwise.rotate,
        rowwise.gate,
        attention.store,
        decode=attention.paged,
        extend=attention.extended,
        prefill=attention.packed_as_decoded,
        train=attention.packed_as_decoded if exact else attention.packed,
    )


def triton_kernels(*, exact: bool) -> Kernels:
    from rlctl.engine.kernels import triton_attention, triton_rope, triton_rowwise

    return Kernels(
        triton_rowwise.fused_add_rms_norm,
        triton_rope.rotate,
        triton_rowwise.gate,
        triton_attention.store,
        decode=partial(triton_attention.paged, exact=exact),
        extend=triton_attention.extended,
        prefill=triton_attention.packed,
        train=triton_attention.packed,
    )
