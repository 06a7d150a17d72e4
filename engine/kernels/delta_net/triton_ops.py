"""Gated DeltaNet in Triton, for heads of 16, 32, 64 or 128. `torch_ops.py` documents the public functions.

The forward pass has three steps: the convolution, the delta rule and the gated norm. The backward pass
recomputes the convolution, and the delta rule in longer chunks.

Here the fields of `decode`'s cache are tensors that hold the buffers' addresses, so that CUDA graphs stay
valid when the cache is freed and allocated again.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlctl.engine.devices import upload
from rlctl.engine.kernels.delta_net.inputs import DeltaNetState, DeltaNetWeights
from rlctl.engine.kernels.delta_net.triton_chunk_gradients import grad_gates, grad_query_key
from rlctl.engine.kernels.delta_net.triton_chunk_states import chunk_states
from rlctl.engine.kernels.delta_net.triton_conv import conv_decode, conv_spans, final_conv_state
from rlctl.engine.kernels.delta_net.triton_conv_backward import conv_backward
from rlctl.engine.kernels.delta_net.triton_forward import mix_decode, mix_runs
from rlctl.engine.kernels.delta_net.triton_layout import Layout
from rlctl.engine.kernels.delta_net.triton_norm import gated_norm, gated_norm_backward
from rlctl.engine.kernels.delta_net.triton_subchunk import state_floats
from rlctl.engine.kernels.packing import Packing

__all__ = ["decode", "packed", "prefill", "state_floats"]


def _contiguous(weights: DeltaNetWeights) -> DeltaNetWeights:
    conv, a_log, dt_bias, norm = (parameter.contiguous() for parameter in weights.parameters())
    return weights._replace(conv=conv, a_log=a_log, dt_bias=dt_bias, norm=norm)


def _address(states: Tensor, entry: int) -> int:
    return states.data_ptr() + entry * states.stride(0) * states.element_size()


def _mix(
    projected: Tensor, weights: DeltaNetWeights, packing: Packing, layout: Layout,
    initial: DeltaNetState | None, kept: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the result of the delta rule, and the final states of the spans in `kept`.

    `kept` must include every prompt that has a continuation.
    """
    sizes = weights.sizes
    qkv, gates = conv_spans(projected, projected if initial is None else initial.conv, weights, layout)
    mixed = projected.new_empty(len(projected), sizes.out_width)
    finals = gates.new_empty(len(kept), sizes.value_heads, state_floats(sizes, projected.dtype))
    targets = {index: _address(finals, entry) for entry, index in enumerate(kept)}
    for stage in layout.stages:
        runs = []
        for index in stage:
            span, source = packing.spans[index], targets.get(layout.prompts[index], 0)
            if initial is not None:
                source = _address(initial.recurrent, index)
            runs.append((span.first_row, span.length, source, targets.get(index, 0)))
        mix_runs(qkv, gates, mixed, upload(np.array(runs, np.int64), projected.device), sizes)
    return mixed, finals


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, packing: Packing, eps: float, key_heads: int, projected: Tensor, *parameters: Tensor
    ) -> Tensor:
        conv, a_log, dt_bias, norm = parameters
        weights = DeltaNetWeights(conv, a_log, dt_bias, norm, eps, key_heads)
        layout = Layout.of(packing)
        mixed, _ = _mix(projected, weights, packing, layout, None, sorted(set(layout.prompts) - {-1}))
        ctx.save_for_backward(projected, mixed, *parameters)
        ctx.packing, ctx.eps, ctx.key_heads = packing, eps, key_heads
        return gated_norm(mixed, projected, weights)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        projected, mixed, conv, a_log, dt_bias, norm = ctx.saved_tensors
        weights = DeltaNetWeights(conv, a_log, dt_bias, norm, ctx.eps, ctx.key_heads)
        needs_conv, _, _, needs_norm = ctx.needs_input_grad[4:]
        layout, grad_projected = Layout.of(ctx.packing), torch.empty_like(projected)
        grad_mixed, grad_norm = gated_norm_backward(
            mixed, projected, weights, grad_out.contiguous(), grad_projected, needs_norm
        )
        qkv, gates = conv_spans(projected, projected, weights, layout)
        chunked = chunk_states(qkv, gates, grad_mixed, weights.sizes, layout)
        grad_heads, sums = grad_query_key(qkv, grad_mixed, chunked, weights, layout)
        grad_targets = chunked.grad_targets
        del qkv, grad_mixed, chunked  # this lowers the peak memory
        grad_a_log, grad_dt_bias = grad_gates(projected, gates, sums, weights, layout, grad_projected)
        grad_conv = conv_backward(
            projected, gates, grad_heads, grad_targets, weights, layout, grad_projected, needs_conv
        )
        return None, None, None, grad_projected, grad_conv, grad_a_log, grad_dt_bias, grad_norm


def packed(projected: Tensor, weights: DeltaNetWeights, packing: Packing) -> Tensor:
    out: Tensor = _Packed.apply(  # type: ignore[no-untyped-call]
        packing, weights.eps, weights.key_heads, projected, *_contiguous(weights).parameters()
    )
    return out


@torch.no_grad()
def prefill(
    projected: Tensor, weights: DeltaNetWeights, packing: Packing, initial: DeltaNetState | None
) -> tuple[Tensor, DeltaNetState]:
    weights, history, cached_rows = _contiguous(weights), projected, None
    if initial is not None:
        initial = DeltaNetState(initial.conv.contiguous(), initial.recurrent.contiguous())
        history, cached_rows = initial.conv, initial.conv.shape[1]
    layout = Layout.of(packing, cached_rows)
    mixed, finals = _mix(projected, weights, packing, layout, initial, list(range(len(packing.spans))))
    state = DeltaNetState(final_conv_state(projected, history, weights, layout), finals)
    return gated_norm(mixed, projected, weights), state


@torch.no_grad()
def decode(projected: Tensor, weights: DeltaNetWeights, cache: DeltaNetState, slots: Tensor) -> Tensor:
    weights = _contiguous(weights)
    qkv, gates = conv_decode(projected, weights, cache.conv, slots)
    mixed = mix_decode(qkv, gates, cache.recurrent, slots, weights.sizes)
    return gated_norm(mixed, projected, weights)
