"""The backward pass of the L2 norm, SiLU and the causal convolution."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.delta_net.inputs import DeltaNetWeights
from rlctl.engine.kernels.delta_net.triton_conv import L2_NORM_EPS, convolve, load_taps, load_window
from rlctl.engine.kernels.delta_net.triton_layout import (
    CHUNK,
    CONTINUATIONS,
    FIRST_ROW,
    LENGTH,
    SPAN_FIELDS,
    Layout,
    fast_sigmoid,
    find_rows,
    load_rows,
    store_rows,
)

GRAD_ACTIVATION_CONFIG = {"ROWS": 32, "num_warps": 4}
GRAD_CONV_CONFIG = {"ROWS": 8, "BLOCK": 128, "num_warps": 1}


@triton.jit
def _silu_slope(x: tl.tensor, sigmoid: tl.tensor) -> Any:
    return sigmoid * (1 + x * (1 - sigmoid))


@triton.jit
def _grad_activation_kernel(
    projected: tl.tensor, conv: tl.tensor, gates: tl.tensor, grad_query_key: tl.tensor,
    grad_targets: tl.tensor, grad_convolved: tl.tensor, spans: tl.tensor, chunks: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    tile, head = tl.program_id(0) // (2 * KEY_HEADS + HEADS), tl.program_id(0) % (2 * KEY_HEADS + HEADS)
    span, offset, row, valid = find_rows(spans, chunks, tile, ROWS)
    if head < 2 * KEY_HEADS:
        key_column = head * KEY_DIM + tl.arange(0, KEY_DIM)
        keys = load_window(projected, projected, span, offset, key_column, WIDTH, WIDTH, TAPS)
        grad = tl.zeros([ROWS, KEY_DIM], tl.float32)
        for member in tl.static_range(HEADS // KEY_HEADS):
            sources = (
                grad_query_key + (head * (HEADS // KEY_HEADS) + member) * KEY_DIM + tl.arange(0, KEY_DIM)
            )
            grad += load_rows(sources, row, valid, 2 * HEADS * KEY_DIM)
        key_total = convolve(keys, conv, key_column, TAPS)
        sigmoid = fast_sigmoid(key_total)
        activated = key_total * sigmoid
        inverse_norm = tl.rsqrt(tl.sum(activated * activated, 1, keep_dims=True) + L2_NORM_EPS)
        unit = activated * inverse_norm
        grad -= unit * tl.sum(grad * unit, 1, keep_dims=True)
        grad *= inverse_norm * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        store_rows(grad_convolved + key_column, row, valid, CHANNELS, grad * _silu_slope(key_total, sigmoid))
    else:
        out_column = (head - 2 * KEY_HEADS) * VALUE_DIM + tl.arange(0, VALUE_DIM)
        column = 2 * KEY_HEADS * KEY_DIM + out_column
        values = load_window(projected, projected, span, offset, column, WIDTH, WIDTH, TAPS)
        beta = tl.load(gates + row * (2 * HEADS) + HEADS + (head - 2 * KEY_HEADS), valid, 0.0)
        grad_value = load_rows(grad_targets + out_column, row, valid, HEADS * VALUE_DIM) * beta[:, None]
        total = convolve(values, conv, column, TAPS)
        grad_value *= _silu_slope(total, fast_sigmoid(total))
        store_rows(grad_convolved + column, row, valid, CHANNELS, grad_value)


@triton.jit
def _load_span(columns: tl.tensor, span: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr) -> Any:
    """Load a span's rows at these offsets, and zeros outside the span."""
    row, valid = tl.load(span + FIRST_ROW) + offset, (offset >= 0) & (offset < tl.load(span + LENGTH))
    return load_rows(columns, row.to(tl.int64), valid, WIDTH).to(tl.float32)


@triton.jit
def _grad_conv_kernel(
    projected: tl.tensor, conv: tl.tensor, grad_convolved: tl.tensor, grad_projected: tl.tensor,
    grad_conv: tl.tensor, spans: tl.tensor, chunks: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a chunk a few rows at a time, so the weight's gradient is summed within threads."""
    chunk = tl.program_id(0) // (CHANNELS // BLOCK)
    column = tl.program_id(0) % (CHANNELS // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    span, first = spans + tl.load(chunks + 2 * chunk) * SPAN_FIELDS, tl.load(chunks + 2 * chunk + 1)
    first_row, length, readers = (
        tl.load(span + FIRST_ROW),
        tl.load(span + LENGTH),
        tl.load(span + CONTINUATIONS),
    )
    taps, sums = load_taps(conv, column, TAPS), (tl.zeros([BLOCK], tl.float32),) * TAPS
    for start in range(first, tl.minimum(first + CHUNK, length), ROWS):
        offset = start + tl.arange(0, ROWS)
        row, valid = (first_row + offset).to(tl.int64), offset < length
        grads = ()  # type: tuple[Any, ...]
        for tap in tl.static_range(TAPS):
            later = TAPS - 1 - tap
            grads += (load_rows(grad_convolved + column, row + later, offset + later < length, CHANNELS),)
        raw = load_rows(projected + column, row, valid, WIDTH)
        total, new_sums = tl.zeros([ROWS, BLOCK], tl.float32), ()  # type: Any, tuple[Any, ...]
        for tap in tl.static_range(TAPS):
            grad, beyond = grads[tap].to(tl.float32), offset + (TAPS - 1 - tap) - length
            # The first tokens of every continuation read the last rows of their prompt.
            for index in range(tl.where(start + ROWS + TAPS > length, readers, 0)):
                grad += _load_span(
                    grad_convolved + column, span + (index + 1) * SPAN_FIELDS, beyond, CHANNELS
                )
            total += grad * taps[tap][None, :]
            new_sums += (sums[tap] + tl.sum(grad * raw, 0),)
        sums = new_sums
        store_rows(grad_projected + column, row, valid, WIDTH, total)
    if grad_conv is not None:
        for tap in tl.static_range(TAPS):
            tl.store(grad_conv + (chunk.to(tl.int64) * TAPS + tap) * CHANNELS + column, sums[tap])


def conv_backward(
    projected: Tensor, gates: Tensor, grad_query_key: Tensor, grad_targets: Tensor, weights: DeltaNetWeights,
    layout: Layout, grad_projected: Tensor, needs_grad_weight: bool,
) -> Tensor | None:  # fmt: skip
    """Write the channels' columns of `grad_projected`. Return the gradient of the convolution's weight."""
    sizes, width = weights.sizes, projected.shape[1]
    grad_convolved = projected.new_empty(len(projected), sizes.channels)
    tiles = len(layout.chunks) * CHUNK.value // GRAD_ACTIVATION_CONFIG["ROWS"]
    _grad_activation_kernel[(tiles * (2 * sizes.key_heads + sizes.value_heads),)](
        projected, weights.conv, gates, grad_query_key, grad_targets, grad_convolved, layout.spans,
        layout.chunks, *sizes, width, **GRAD_ACTIVATION_CONFIG,
    )  # fmt: skip
    tiles, block = len(layout.chunks), math.gcd(GRAD_CONV_CONFIG["BLOCK"], sizes.channels)
    sums = gates.new_empty(tiles, sizes.taps, sizes.channels) if needs_grad_weight else None
    _grad_conv_kernel[(tiles * sizes.channels // block,)](
        projected, weights.conv, grad_convolved, grad_projected, sums, layout.spans, layout.chunks,
        sizes.channels, sizes.taps, width, **GRAD_CONV_CONFIG | {"BLOCK": block},
    )  # fmt: skip
    return None if sums is None else sums.sum(0).T.contiguous()
