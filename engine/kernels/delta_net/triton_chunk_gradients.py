"""The gradients of the queries, keys and gates of all chunks at once, in the terms of `triton_chunk_states`.

A token's decay scales every product of a token before it with a token from it on. The kernels therefore leave
three sums for each token: one that counts for the decays up to that token, one that counts for the decays
after it, and the gradient of beta. Products that no decay scales are left out. With a strong decay, their
rounding errors would exceed the gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.delta_net.inputs import DeltaNetWeights
from rlctl.engine.kernels.delta_net.triton_chunk_states import (
    BETA,
    FACTORS,
    FROM_START,
    LOG_FROM_START,
    TO_END,
    Chunked,
)
from rlctl.engine.kernels.delta_net.triton_layout import (
    CHUNK,
    Layout,
    decay_between,
    find_rows,
    load_rows,
    store_rows,
)

GRAD_MATRICES_CONFIG = {"BLOCK": 64, "num_warps": 2, "num_stages": 2}
GRAD_QUERY_KEY_CONFIG = {"ROWS": 32, "BLOCK_V": 32, "num_warps": 4, "num_stages": 3}

# The offsets of a chunk's vectors in `sums`.
UP_TO, AFTER, GRAD_BETA, SUMS = (tl.constexpr(CHUNK.value * index) for index in range(4))


@triton.jit
def _row_products(
    left: tl.tensor, right: tl.tensor, row: tl.tensor, valid: tl.tensor,
    WIDTH: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the dot product of each row of a head of `left` with each row of a head of `right`."""
    total = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, DIM, BLOCK):
        column = start + tl.arange(0, BLOCK)
        right_rows = load_rows(right + column, row, valid, WIDTH)
        total = tl.dot(load_rows(left + column, row, valid, WIDTH), tl.trans(right_rows), total)
    return total


@triton.jit
def _grad_matrices_kernel(
    qkv: tl.tensor, grad_mixed: tl.tensor, factors: tl.tensor, matrices: tl.tensor, deltas: tl.tensor,
    grad_targets: tl.tensor, grad_matrices: tl.tensor, sums: tl.tensor, spans: tl.tensor, chunks: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of K K^T and Q K^T, and start `sums` with the products within the chunk."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    entry, head, token = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    _, _, row, valid = find_rows(spans, chunks, tl.program_id(0) // HEADS, CHUNK)
    matrix = entry * (2 * CHUNK * CHUNK) + token[:, None] * CHUNK + token[None, :]
    below, factor = token[:, None] > token[None, :], factors + entry * FACTORS + token
    delta = deltas + head * VALUE_DIM

    grad = grad_mixed + head * VALUE_DIM
    grad_scores = _row_products(grad, delta, row, valid, HEADS * VALUE_DIM, VALUE_DIM, BLOCK)
    grad_query_key = grad_scores * decay_between(tl.load(factor + LOG_FROM_START))
    tl.store(grad_matrices + matrix + CHUNK * CHUNK, grad_query_key.to(qkv.dtype.element_ty))
    products = tl.where(below, grad_scores * tl.load(matrices + matrix + CHUNK * CHUNK), 0.0)
    up_to = tl.sum(products, 1) - tl.sum(products, 0)

    grad = grad_targets + head * VALUE_DIM
    grad_overlap = -_row_products(grad, delta, row, valid, HEADS * VALUE_DIM, VALUE_DIM, BLOCK)
    decayed = tl.where(below, grad_overlap * decay_between(tl.load(factor + LOG_FROM_START)), 0.0)
    beta = tl.load(factor + BETA)
    tl.store(grad_matrices + matrix, (decayed * beta[:, None]).to(qkv.dtype.element_ty))
    key = qkv + (KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM
    products = decayed * _row_products(key, key, row, valid, CHANNELS, KEY_DIM, BLOCK)
    grad_beta = tl.sum(products, 1)
    up_to += grad_beta * beta - tl.sum(products * beta[:, None], 0)
    tl.store(sums + entry * SUMS + UP_TO + token, up_to)
    tl.store(sums + entry * SUMS + GRAD_BETA + token, grad_beta)


@triton.jit
def _grad_query_key_kernel(
    qkv: tl.tensor, grad_mixed: tl.tensor, factors: tl.tensor, states: tl.tensor, grad_states: tl.tensor,
    deltas: tl.tensor, grad_targets: tl.tensor, grad_matrices: tl.tensor, grad_query_key: tl.tensor,
    sums: tl.tensor, spans: tl.tensor, chunks: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of some of a chunk's queries and keys, and add the states' products to `sums`."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    PARTS: tl.constexpr = CHUNK // ROWS
    part, entry = tl.program_id(0) % PARTS, (tl.program_id(0) // PARTS).to(tl.int64)
    chunk, head = tl.program_id(0) // PARTS // HEADS, tl.program_id(0) // PARTS % HEADS
    _, _, row, valid = find_rows(spans, chunks, chunk * PARTS + part, ROWS)
    token, key_column = part * ROWS + tl.arange(0, ROWS), tl.arange(0, KEY_DIM)

    grad_query = tl.zeros([ROWS, KEY_DIM], tl.float32)
    grad_reader, grad_writer = tl.zeros_like(grad_query), tl.zeros_like(grad_query)
    value_products, state_products = tl.zeros([ROWS, BLOCK_V], tl.float32), tl.zeros([BLOCK_V], tl.float32)
    for start in range(0, VALUE_DIM, BLOCK_V):
        in_head = start + tl.arange(0, BLOCK_V)
        column = head * VALUE_DIM + in_head
        in_states = entry * (VALUE_DIM * KEY_DIM) + in_head[:, None] * KEY_DIM + key_column[None, :]
        state, grad_state = tl.load(states + in_states), tl.load(grad_states + in_states)
        grad_target = load_rows(grad_targets + column, row, valid, HEADS * VALUE_DIM)
        grad_query = tl.dot(load_rows(grad_mixed + column, row, valid, HEADS * VALUE_DIM), state, grad_query)
        grad_reader = tl.dot(grad_target, state, grad_reader)
        grad_writer = tl.dot(
            load_rows(deltas + column, row, valid, HEADS * VALUE_DIM), grad_state, grad_writer
        )
        value = load_rows(qkv + 2 * KEY_HEADS * KEY_DIM + column, row, valid, CHANNELS)
        value_products += value.to(tl.float32) * grad_target.to(tl.float32)
        state_products += tl.sum(state.to(tl.float32) * grad_state.to(tl.float32), 1)

    factor = factors + entry * FACTORS + token
    from_start, beta = tl.load(factor + FROM_START), tl.load(factor + BETA)
    grad_query *= from_start[:, None]
    grad_reader *= -from_start[:, None]
    grad_writer *= tl.load(factor + TO_END)[:, None]
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + key_column
    keys = queries + KEY_HEADS * KEY_DIM
    key = load_rows(keys, row, valid, CHANNELS)
    read = tl.sum(grad_reader * key, 1)
    up_to = tl.sum(grad_query * load_rows(queries, row, valid, CHANNELS), 1) + read * beta
    up_to += tl.where(token == CHUNK - 1, from_start * tl.sum(state_products), 0.0)
    token_sums = sums + entry * SUMS + token
    tl.store(token_sums + UP_TO, tl.load(token_sums + UP_TO) + up_to)
    tl.store(token_sums + AFTER, tl.sum(grad_writer * key, 1))
    tl.store(token_sums + GRAD_BETA, tl.load(token_sums + GRAD_BETA) + read + tl.sum(value_products, 1))
    grad_key = grad_reader * beta[:, None] + grad_writer

    _, _, chunk_row, chunk_valid = find_rows(spans, chunks, chunk, CHUNK)
    matrix, other = grad_matrices + entry * (2 * CHUNK * CHUNK), tl.arange(0, CHUNK)
    by_row = matrix + token[:, None] * CHUNK + other[None, :]
    by_column = matrix + other[:, None] * CHUNK + token[None, :]
    chunk_keys = load_rows(keys, chunk_row, chunk_valid, CHANNELS)
    grad_query = tl.dot(tl.load(by_row + CHUNK * CHUNK), chunk_keys, grad_query)
    grad_key = tl.dot(tl.load(by_row), chunk_keys, grad_key)
    grad_key = tl.dot(tl.trans(tl.load(by_column)), chunk_keys, grad_key)
    chunk_queries = load_rows(queries, chunk_row, chunk_valid, CHANNELS)
    grad_key = tl.dot(tl.trans(tl.load(by_column + CHUNK * CHUNK)), chunk_queries, grad_key)
    targets = grad_query_key + head * KEY_DIM + key_column
    store_rows(targets, row, valid, 2 * HEADS * KEY_DIM, grad_query)
    store_rows(targets + HEADS * KEY_DIM, row, valid, 2 * HEADS * KEY_DIM, grad_key)


@triton.jit
def _grad_gates_kernel(
    projected: tl.tensor, gates: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, sums: tl.tensor,
    grad_projected: tl.tensor, grad_parameters: tl.tensor, spans: tl.tensor, chunks: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    entry, head, token = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    _, _, row, valid = find_rows(spans, chunks, tl.program_id(0) // HEADS, CHUNK)
    token_sums = sums + entry * SUMS + token
    up_to, after = tl.load(token_sums + UP_TO), tl.load(token_sums + AFTER)
    grad_log_decay = tl.sum(tl.where(token[:, None] >= token[None, :], up_to[:, None], after[:, None]), 0)
    gate, logits = gates + row * (2 * HEADS) + head, row * WIDTH + (WIDTH - 2 * HEADS) + head
    beta = tl.load(gate + HEADS, valid, 0.0)
    tl.store(grad_projected + logits, tl.load(token_sums + GRAD_BETA) * beta * (1 - beta), valid)
    logit = tl.load(projected + logits + HEADS, valid, 0.0).to(tl.float32) + tl.load(dt_bias + head)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    grad_logit = tl.where(valid, -grad_log_decay * rate * tl.sigmoid(logit), 0.0)
    tl.store(grad_projected + logits + HEADS, grad_logit, valid)
    tl.store(grad_parameters + entry * 2, tl.sum(grad_log_decay * tl.load(gate, valid, 0.0)))
    tl.store(grad_parameters + entry * 2 + 1, tl.sum(grad_logit))


def grad_query_key(
    qkv: Tensor, grad_mixed: Tensor, chunked: Chunked, weights: DeltaNetWeights, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Return the gradients of each value head's query and key, [tokens, 2, heads, key_dim], and `sums`."""
    sizes, (factors, matrices, states, grad_states, deltas, grad_targets) = weights.sizes, chunked
    entries = len(layout.chunks) * sizes.value_heads
    grad_matrices, sums = torch.empty_like(matrices), factors.new_empty(entries, SUMS.value)
    block = min(GRAD_MATRICES_CONFIG["BLOCK"], sizes.key_dim, sizes.value_dim)
    _grad_matrices_kernel[(entries,)](
        qkv, grad_mixed, factors, matrices, deltas, grad_targets, grad_matrices, sums, layout.spans,
        layout.chunks, *sizes[:4], **GRAD_MATRICES_CONFIG | {"BLOCK": block},
    )  # fmt: skip
    grad = qkv.new_empty(len(qkv), 2, sizes.value_heads, sizes.key_dim)
    launch = GRAD_QUERY_KEY_CONFIG | {"BLOCK_V": min(GRAD_QUERY_KEY_CONFIG["BLOCK_V"], sizes.value_dim)}
    _grad_query_key_kernel[(entries * CHUNK.value // launch["ROWS"],)](
        qkv, grad_mixed, factors, states, grad_states, deltas, grad_targets, grad_matrices, grad, sums,
        layout.spans, layout.chunks, *sizes[:4], **launch,
    )  # fmt: skip
    return grad, sums


def grad_gates(
    projected: Tensor, gates: Tensor, sums: Tensor, weights: DeltaNetWeights, layout: Layout,
    grad_projected: Tensor,
) -> Tensor:  # fmt: skip
    """Write the logits' columns of `grad_projected`. Return the gradients of `a_log` and `dt_bias`."""
    heads = len(weights.a_log)
    grad_parameters = sums.new_empty(len(layout.chunks), heads, 2)
    _grad_gates_kernel[(len(sums),)](
        projected, gates, weights.a_log, weights.dt_bias, sums, grad_projected, grad_parameters, layout.spans,
        layout.chunks, heads, projected.shape[1], num_warps=1,
    )  # fmt: skip
    return grad_parameters.sum(0).T.contiguous()
