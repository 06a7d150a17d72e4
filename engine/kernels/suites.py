"""The two suites of native kernels, in plain torch and in Triton, behind one interface.

The torch version of each operation documents it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rlctl.engine.kernels import attention, rowwise
from rlctl.engine.kernels.activations import Glu
from rlctl.engine.kernels.attention import AttentionSettings, DecodeLayout
from rlctl.engine.kernels.delta_net import torch_ops as torch_delta_net
from rlctl.engine.kernels.delta_net.inputs import DeltaNetSizes, DeltaNetState, DeltaNetWeights
from rlctl.engine.kernels.moe import torch_ops as torch_moe
from rlctl.engine.kernels.moe.inputs import ExpertWeights, Routing
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.rowwise import NormSettings


@dataclass(frozen=True)
class AttentionKernels:
    store_kv: Callable[[Tensor, int, Tensor, Tensor, Tensor], None]
    decode: Callable[[Tensor, AttentionSettings, Tensor, DecodeLayout], Tensor]
    extend: Callable[[Tensor, AttentionSettings, Tensor, Tensor, Packing], Tensor]
    prefill: Callable[[Tensor, AttentionSettings, Packing], Tensor]
    train: Callable[[Tensor, AttentionSettings, Packing], Tensor]


@dataclass(frozen=True)
class DeltaNetKernels:
    state_floats: Callable[[DeltaNetSizes, torch.dtype], int]
    decode: Callable[[Tensor, DeltaNetWeights, DeltaNetState, Tensor], Tensor]
    prefill: Callable[[Tensor, DeltaNetWeights, Packing, DeltaNetState | None], tuple[Tensor, DeltaNetState]]
    train: Callable[[Tensor, DeltaNetWeights, Packing], Tensor]


@dataclass(frozen=True)
class MoeKernels:
    router_logits: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    route: Callable[[Tensor, Tensor, Tensor | None, int, bool], Routing]
    experts: Callable[
        [Tensor, Tensor, Tensor, ExpertWeights, ExpertWeights, Callable[[Tensor], Tensor]], Tensor
    ]
    combine: Callable[[Tensor, Tensor, Tensor | None], Tensor]


class GluKernel(Protocol):
    def __call__(self, gate_up: Tensor, form: Glu) -> Tensor: ...


@dataclass(frozen=True)
class Kernels:
    rms_norm: Callable[[Tensor, Tensor, NormSettings], Tensor]
    fused_add_rms_norm: Callable[[Tensor, Tensor, Tensor, NormSettings], tuple[Tensor, Tensor]]
    rope: Callable[[Tensor, int, Tensor, Tensor, list[Tensor], NormSettings], Tensor]
    split_gate: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    glu: GluKernel
    attention: AttentionKernels
    delta_net: DeltaNetKernels
    moe: MoeKernels


def torch_kernels(*, exact: bool) -> Kernels:
    """Prefill always has the bits of decoding, so that preemption does not change a completion."""
    return Kernels(
        rowwise.rms_norm,
        rowwise.fused_add_rms_norm,
        rowwise.rope,
        rowwise.split_gate,
        rowwise.glu,
        AttentionKernels(
            attention.store_kv,
            decode=attention.paged_decode,
            extend=attention.paged_extend,
            prefill=attention.packed_exact,
            train=attention.packed_exact if exact else attention.packed,
        ),
        DeltaNetKernels(
            torch_delta_net.state_floats,
            torch_delta_net.decode,
            torch_delta_net.prefill,
            train=torch_delta_net.packed,
        ),
        MoeKernels(torch_moe.router_logits, torch_moe.route, torch_moe.experts, torch_moe.combine),
    )


def triton_kernels() -> Kernels:
    from rlctl.engine.kernels import (
        triton_attention,
        triton_glu,
        triton_norm,
        triton_output_gate,
        triton_paged_attention,
        triton_rope,
    )
    from rlctl.engine.kernels.delta_net import triton_ops as triton_delta_net
    from rlctl.engine.kernels.moe import triton_ops as triton_moe

    return Kernels(
        triton_norm.rms_norm,
        triton_norm.fused_add_rms_norm,
        triton_rope.rope,
        triton_output_gate.split_gate,
        triton_glu.glu,
        AttentionKernels(
            triton_paged_attention.store_kv,
            decode=triton_paged_attention.paged_decode,
            extend=triton_paged_attention.paged_extend,
            prefill=triton_attention.packed,
            train=triton_attention.packed,
        ),
        DeltaNetKernels(
            triton_delta_net.state_floats,
            triton_delta_net.decode,
            triton_delta_net.prefill,
            train=triton_delta_net.packed,
        ),
        MoeKernels(triton_moe.router_logits, triton_moe.route, triton_moe.experts, triton_moe.combine),
    )
