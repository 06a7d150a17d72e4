"""The inputs of the delta rule: the causal convolution, SiLU, the L2 norm of queries and keys, and the gates.

`qkv` is [tokens, channels] in the model's dtype. `gates` is [tokens, 2, value_heads] in float32: the
logarithm of the decay, and beta. The kernels for spans and for decoding share their arithmetic, and run
without FP fusion, so they give the same bits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.delta_net import inputs
from rlctl.engine.kernels.delta_net.inputs import DeltaNetWeights
from rlctl.engine.kernels.delta_net.triton_layout import (
    CHUNK,
    FIRST_ROW,
    HISTORY_END,
    HISTORY_LEN,
    LENGTH,
    SPAN_FIELDS,
    Layout,
    fast_sigmoid,
    find_rows,
    load_rows,
    store_rows,
    sum_squares,
)
from rlctl.engine.kernels.triton_target import DependentLaunch, as_pointer, wait_for_previous_kernel

CONV_CONFIG = {"ROWS": 8, "num_warps": 1}
DECODE_CONV_CONFIG = {"ROWS": 8, "num_warps": 4}
L2_NORM_EPS = tl.constexpr(inputs.L2_NORM_EPS)


@triton.jit
def _find_inputs(
    projected: tl.tensor, history: tl.tensor, span: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, HISTORY_WIDTH: tl.constexpr,
) -> Any:  # fmt: skip
    """Return pointers to a span's rows at these offsets, and their mask. The history precedes offset 0."""
    own = projected + (tl.load(span + FIRST_ROW) + offset).to(tl.int64) * WIDTH
    earlier = history + (tl.load(span + HISTORY_END) + offset).to(tl.int64) * HISTORY_WIDTH
    valid = (offset >= -tl.load(span + HISTORY_LEN)) & (offset < tl.load(span + LENGTH))
    return tl.where(offset < 0, earlier, own), valid


@triton.jit
def load_window(
    projected: tl.tensor, history: tl.tensor, span: tl.tensor, offset: tl.tensor, column: tl.tensor,
    WIDTH: tl.constexpr, HISTORY_WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> Any:  # fmt: skip
    """Return a tuple of the tiles that each tap reads."""
    window = ()  # type: tuple[Any, ...]
    for tap in tl.static_range(TAPS):
        rows, valid = _find_inputs(projected, history, span, offset + (tap + 1 - TAPS), WIDTH, HISTORY_WIDTH)
        window += (tl.load(rows[:, None] + column[None, :], mask=valid[:, None], other=0.0),)
    return window


@triton.jit
def load_taps(conv: tl.tensor, column: tl.tensor, TAPS: tl.constexpr) -> Any:
    """Return a tuple of each tap's weights. Loads between the uses would each wait behind a barrier."""
    taps = ()  # type: tuple[Any, ...]
    for tap in tl.static_range(TAPS):
        taps += (tl.load(conv + column * TAPS + tap),)
    return taps


@triton.jit
def convolve(window: tl.tuple, conv: tl.tensor, column: tl.tensor, TAPS: tl.constexpr) -> Any:
    taps, total = load_taps(conv, column, TAPS), tl.zeros(window[0].shape, tl.float32)
    for tap in tl.static_range(TAPS):
        total = tl.fma(window[tap].to(tl.float32), taps[tap].to(tl.float32)[None, :], total)
    return total


@triton.jit
def _activate_query_key(total: tl.tensor, is_query: tl.tensor, KEY_DIM: tl.constexpr) -> Any:
    activated = total * fast_sigmoid(total)
    return activated * (
        tl.rsqrt(sum_squares(activated) + L2_NORM_EPS) * tl.where(is_query, KEY_DIM**-0.5, 1.0)
    )


@triton.jit
def _store_gates(
    projected: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, gates: tl.tensor, row: tl.tensor,
    valid: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    logits = projected + row * WIDTH + (WIDTH - 2 * HEADS) + head
    beta = tl.sigmoid(tl.load(logits, valid, 0.0).to(tl.float32))
    logit = tl.load(logits + HEADS, valid, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    softplus = tl.maximum(logit, 0.0) + tl.log(1 + tl.exp(-tl.abs(logit)))
    log_decay = -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus
    target = gates + row * (2 * HEADS) + head
    tl.store(target, log_decay, valid)
    tl.store(target + HEADS, beta, valid)


@triton.jit
def _conv_kernel(
    projected: tl.tensor, history: tl.tensor, conv: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    qkv: tl.tensor, gates: tl.tensor, spans: tl.tensor, chunks: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, HISTORY_WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    tile, head = tl.program_id(0) // (2 * KEY_HEADS + HEADS), tl.program_id(0) % (2 * KEY_HEADS + HEADS)
    span, offset, row, valid = find_rows(spans, chunks, tile, ROWS)
    if head < 2 * KEY_HEADS:
        key_column = head * KEY_DIM + tl.arange(0, KEY_DIM)
        keys = load_window(projected, history, span, offset, key_column, WIDTH, HISTORY_WIDTH, TAPS)
        normed = _activate_query_key(convolve(keys, conv, key_column, TAPS), head < KEY_HEADS, KEY_DIM)
        store_rows(qkv + key_column, row, valid, CHANNELS, normed)
    else:
        column = 2 * KEY_HEADS * KEY_DIM + (head - 2 * KEY_HEADS) * VALUE_DIM + tl.arange(0, VALUE_DIM)
        values = load_window(projected, history, span, offset, column, WIDTH, HISTORY_WIDTH, TAPS)
        total = convolve(values, conv, column, TAPS)
        store_rows(qkv + column, row, valid, CHANNELS, total * fast_sigmoid(total))
        _store_gates(projected, a_log, dt_bias, gates, row, valid, head - 2 * KEY_HEADS, HEADS, WIDTH)


@triton.jit
def _conv_state_kernel(
    projected: tl.tensor, history: tl.tensor, final: tl.tensor, spans: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr, HISTORY_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    span = spans + row // (TAPS - 1) * SPAN_FIELDS
    offset = tl.load(span + LENGTH) - (TAPS - 1) + row[None] % (TAPS - 1)
    source, valid = _find_inputs(projected, history, span, offset, WIDTH, HISTORY_WIDTH)
    values = tl.load(source + column, mask=valid & (column < CHANNELS), other=0.0)
    tl.store(final + row.to(tl.int64) * CHANNELS + column, values, mask=column < CHANNELS)


@triton.jit
def _shift_window(
    projected: tl.tensor, cache: tl.tensor, row: tl.tensor, slot: tl.tensor, column: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> Any:  # fmt: skip
    """Return the tiles that each tap reads for a new token, and leave all but the oldest in the cache."""
    window = ()  # type: tuple[Any, ...]
    for tap in tl.static_range(TAPS - 1):
        window += (load_rows(cache + column, slot * (TAPS - 1) + tap, slot != 0, CHANNELS),)
    window += (load_rows(projected + column, row, slot != 0, WIDTH),)
    tl.debug_barrier()  # one thread may overwrite what another reads
    for tap in tl.static_range(TAPS - 1):
        store_rows(cache + column, slot * (TAPS - 1) + tap, slot != 0, CHANNELS, window[tap + 1])
    return window


@DependentLaunch
@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["address", "slots"])
def _decode_conv_kernel(
    projected: tl.tensor, conv: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, qkv: tl.tensor,
    gates: tl.tensor, address: tl.tensor, slots: tl.tensor, rows: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot = tl.load(slots + row, row < rows, 0).to(tl.int64)
    live = slot != 0
    cache = as_pointer(tl.load(address), projected.dtype.element_ty)
    if head < 2 * KEY_HEADS:
        key_column = head * KEY_DIM + tl.arange(0, KEY_DIM)
        keys = _shift_window(projected, cache, row, slot, key_column, CHANNELS, WIDTH, TAPS)
        normed = _activate_query_key(convolve(keys, conv, key_column, TAPS), head < KEY_HEADS, KEY_DIM)
        store_rows(qkv + key_column, row, live, CHANNELS, normed)
    else:
        column = 2 * KEY_HEADS * KEY_DIM + (head - 2 * KEY_HEADS) * VALUE_DIM + tl.arange(0, VALUE_DIM)
        values = _shift_window(projected, cache, row, slot, column, CHANNELS, WIDTH, TAPS)
        total = convolve(values, conv, column, TAPS)
        store_rows(qkv + column, row, live, CHANNELS, total * fast_sigmoid(total))
        _store_gates(projected, a_log, dt_bias, gates, row, live, head - 2 * KEY_HEADS, HEADS, WIDTH)


def _new_outputs(projected: Tensor, weights: DeltaNetWeights) -> tuple[Tensor, Tensor]:
    gates = projected.new_empty(len(projected), 2, len(weights.a_log), dtype=torch.float32)
    return projected.new_empty(len(projected), len(weights.conv)), gates


def conv_spans(
    projected: Tensor, history: Tensor, weights: DeltaNetWeights, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Return `qkv` and `gates`. `history` is the spans' initial convolution state, or else `projected`."""
    sizes, (qkv, gates) = weights.sizes, _new_outputs(projected, weights)
    tiles = len(layout.chunks) * CHUNK.value // CONV_CONFIG["ROWS"]
    _conv_kernel[(tiles * (2 * sizes.key_heads + sizes.value_heads),)](
        projected, history, weights.conv, weights.a_log, weights.dt_bias, qkv, gates, layout.spans,
        layout.chunks, *sizes, projected.shape[1], history.shape[-1], **CONV_CONFIG, enable_fp_fusion=False,
    )  # fmt: skip
    return qkv, gates


def final_conv_state(projected: Tensor, history: Tensor, weights: DeltaNetWeights, layout: Layout) -> Tensor:
    (channels, taps), block = weights.conv.shape, 1024
    final = projected.new_empty(len(layout.spans), taps - 1, channels)
    _conv_state_kernel[(len(final) * (taps - 1), triton.cdiv(channels, block))](
        projected, history, final, layout.spans, channels, taps, projected.shape[1], history.shape[-1], block
    )
    return final


def conv_decode(
    projected: Tensor, weights: DeltaNetWeights, address: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance the cached convolution state, and return `qkv` and `gates`. Slot 0 is skipped."""
    sizes, (qkv, gates) = weights.sizes, _new_outputs(projected, weights)
    grid = (2 * sizes.key_heads + sizes.value_heads, triton.cdiv(len(projected), DECODE_CONV_CONFIG["ROWS"]))
    _decode_conv_kernel[grid](
        projected, weights.conv, weights.a_log, weights.dt_bias, qkv, gates, address, slots, len(projected),
        *sizes, projected.shape[1], **DECODE_CONV_CONFIG, enable_fp_fusion=False,
    )  # fmt: skip
    return qkv, gates
