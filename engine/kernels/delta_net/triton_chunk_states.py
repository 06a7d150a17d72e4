"""The chunked form of the delta rule, which gives the backward pass each chunk's state and its gradient.

For one chunk of one head, with the tokens as rows and the initial state S as [value_dim, key_dim]:

    between[i, j] = the decay after token j, up to token i (0 for j > i)
    overlap = beta * between * K K^T, below the diagonal        solver = (I + overlap)^-1
    target = beta * (V - from_start * K S^T)                    delta = solver target
    scores = between * Q K^T                                    mixed = from_start * Q S^T + scores delta
    next S = from_start[-1] * S + (to_end * delta)^T K

These kernels and those of `triton_chunk_gradients.py` use under 4 warps or under 64 rows in a matmul, which
selects the `mma.sync` instructions. Triton 3.6's assembler is known to miscompile similar `wgmma` chains.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.devices import upload
from rlctl.engine.kernels.delta_net.inputs import DeltaNetSizes
from rlctl.engine.kernels.delta_net.triton_layout import (
    CHUNK,
    CONTINUATIONS,
    FIRST_CHUNK,
    FIRST_ROW,
    LENGTH,
    PROMPT,
    SPAN_FIELDS,
    Layout,
    decay_between,
    find_rows,
    load_rows,
    solve,
)

SOLVE_CONFIG = {"num_warps": 2}
STATES_CONFIG = {"BLOCK_V": 32, "num_warps": 4, "num_stages": 2}
GRAD_STATES_CONFIG = {"BLOCK_V": 32, "num_warps": 4, "num_stages": 2}

# The offsets of a chunk's vectors in `Chunked.factors`.
LOG_FROM_START, FROM_START, TO_END, BETA, FACTORS = (tl.constexpr(CHUNK.value * index) for index in range(5))


class Chunked(NamedTuple):
    factors: Tensor
    """[chunks, heads, 4, CHUNK] in float32."""
    matrices: Tensor
    """[chunks, heads, 2, CHUNK, CHUNK]: `solver` and `scores`."""
    states: Tensor
    """[chunks, heads, value_dim, key_dim], at the start of each chunk."""
    grad_states: Tensor
    """The gradient of the state at the end of each chunk."""
    deltas: Tensor
    """[tokens, heads * value_dim]."""
    grad_targets: Tensor


@triton.jit
def _solve_kernel(
    qkv: tl.tensor, gates: tl.tensor, factors: tl.tensor, matrices: tl.tensor, spans: tl.tensor,
    chunks: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    entry, head, token = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    _, _, row, valid = find_rows(spans, chunks, tl.program_id(0) // HEADS, CHUNK)
    log_from_start = tl.cumsum(tl.load(gates + row * (2 * HEADS) + head, valid, 0.0), 0)
    beta = tl.load(gates + row * (2 * HEADS) + HEADS + head, valid, 0.0)
    factor = factors + entry * FACTORS + token
    tl.store(factor + LOG_FROM_START, log_from_start)
    tl.store(factor + FROM_START, tl.exp(log_from_start))
    tl.store(factor + TO_END, tl.exp(tl.min(log_from_start) - log_from_start))
    tl.store(factor + BETA, beta)

    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)
    key = load_rows(queries + KEY_HEADS * KEY_DIM, row, valid, CHANNELS)
    matrix = matrices + entry * (2 * CHUNK * CHUNK) + token[:, None] * CHUNK + token[None, :]
    scores = tl.dot(load_rows(queries, row, valid, CHANNELS), tl.trans(key)) * decay_between(log_from_start)
    tl.store(matrix + CHUNK * CHUNK, scores.to(key.dtype))
    tl.store(matrix, solve(key, beta, decay_between(log_from_start)))


@triton.jit
def _find_block(order: tl.tensor, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr) -> Any:
    """Return this program's span and head, and its columns among all heads' values."""
    BLOCKS: tl.constexpr = HEADS * VALUE_DIM // BLOCK_V
    block, index = tl.program_id(0) % BLOCKS, tl.load(order + tl.program_id(0) // BLOCKS).to(tl.int64)
    return index, block // (VALUE_DIM // BLOCK_V), block * BLOCK_V + tl.arange(0, BLOCK_V)


@triton.jit
def _states_kernel(
    qkv: tl.tensor, factors: tl.tensor, matrices: tl.tensor, states: tl.tensor, deltas: tl.tensor,
    finals: tl.tensor, spans: tl.tensor, order: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """The tokens are the columns of the tiles here, so that the state is the left operand of its matmul."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    STATE: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    index, head, column = _find_block(order, HEADS, VALUE_DIM, BLOCK_V)
    span, token = spans + index * SPAN_FIELDS, tl.arange(0, CHUNK)
    first_row, length = tl.load(span + FIRST_ROW).to(tl.int64), tl.load(span + LENGTH)
    first_chunk, prompt = tl.load(span + FIRST_CHUNK).to(tl.int64), tl.load(span + PROMPT).to(tl.int64)
    keys = qkv + (KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + tl.arange(0, KEY_DIM)
    in_state = column[:, None] * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    state = tl.load(finals + prompt * STATE + in_state, mask=prompt[None] >= 0, other=0.0)
    for step in range(tl.cdiv(length, CHUNK)):
        row, valid = first_row + token + step * CHUNK, token + step * CHUNK < length
        entry = (first_chunk + step) * HEADS + head
        factor = factors + entry * FACTORS
        key = load_rows(keys, row, valid, CHANNELS)
        value = tl.trans(load_rows(qkv + 2 * KEY_HEADS * KEY_DIM + column, row, valid, CHANNELS))
        solver = tl.load(matrices + entry * (2 * CHUNK * CHUNK) + token[:, None] * CHUNK + token[None, :])
        from_start, to_end = tl.load(factor + FROM_START + token), tl.load(factor + TO_END + token)
        beta, decay = tl.load(factor + BETA + token), tl.load(factor + FROM_START + CHUNK - 1)
        rounded = state.to(key.dtype)
        tl.store(states + (first_chunk + step) * STATE + in_state, rounded)
        target = (value.to(tl.float32) - tl.dot(rounded, tl.trans(key)) * from_start[None, :]) * beta[None, :]
        delta = tl.dot(target.to(key.dtype), tl.trans(solver))
        target_rows = deltas + column[:, None] + row[None, :] * (HEADS * VALUE_DIM)
        tl.store(target_rows, delta.to(key.dtype), mask=valid[None, :])
        state = tl.dot((delta * to_end[None, :]).to(key.dtype), key, state * decay)
    tl.store(finals + index * STATE + in_state, state, mask=prompt[None] < 0)


@triton.jit
def _grad_states_kernel(
    qkv: tl.tensor, factors: tl.tensor, matrices: tl.tensor, grad_mixed: tl.tensor, grad_states: tl.tensor,
    grad_targets: tl.tensor, grad_initials: tl.tensor, spans: tl.tensor, order: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    STATE: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    index, head, column = _find_block(order, HEADS, VALUE_DIM, BLOCK_V)
    span, token = spans + index * SPAN_FIELDS, tl.arange(0, CHUNK)
    first_row, length = tl.load(span + FIRST_ROW).to(tl.int64), tl.load(span + LENGTH)
    first_chunk, steps = tl.load(span + FIRST_CHUNK).to(tl.int64), tl.cdiv(length, CHUNK)
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)
    in_state = column[:, None] * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    grad_state = tl.zeros([BLOCK_V, KEY_DIM], tl.float32)
    for continuation in range(tl.load(span + CONTINUATIONS)):
        grad_state += tl.load(grad_initials + (index + 1 + continuation) * STATE + in_state)
    for done in range(steps):
        step = steps - 1 - done
        row, valid = first_row + token + step * CHUNK, token + step * CHUNK < length
        entry = (first_chunk + step) * HEADS + head
        factor = factors + entry * FACTORS
        query = load_rows(queries, row, valid, CHANNELS)
        key = load_rows(queries + KEY_HEADS * KEY_DIM, row, valid, CHANNELS)
        grad = tl.trans(load_rows(grad_mixed + column, row, valid, HEADS * VALUE_DIM))
        matrix = matrices + entry * (2 * CHUNK * CHUNK) + token[:, None] * CHUNK + token[None, :]
        from_start, to_end = tl.load(factor + FROM_START + token), tl.load(factor + TO_END + token)
        beta, decay = tl.load(factor + BETA + token), tl.load(factor + FROM_START + CHUNK - 1)
        rounded = grad_state.to(key.dtype)
        tl.store(grad_states + (first_chunk + step) * STATE + in_state, rounded)
        grad_delta = tl.dot(rounded, tl.trans(key)) * to_end[None, :]
        grad_delta = tl.dot(grad, tl.load(matrix + CHUNK * CHUNK), grad_delta)
        grad_target = tl.dot(grad_delta.to(key.dtype), tl.load(matrix))
        target_rows = grad_targets + column[:, None] + row[None, :] * (HEADS * VALUE_DIM)
        tl.store(target_rows, grad_target.to(key.dtype), mask=valid[None, :])
        grad_state = tl.dot((grad * from_start[None, :]).to(key.dtype), query, grad_state * decay)
        grad_state = tl.dot((grad_target * (-beta * from_start)[None, :]).to(key.dtype), key, grad_state)
    tl.store(grad_initials + index * STATE + in_state, grad_state)


def chunk_states(
    qkv: Tensor, gates: Tensor, grad_mixed: Tensor, sizes: DeltaNetSizes, layout: Layout
) -> Chunked:
    entries = (len(layout.chunks), sizes.value_heads)
    factors = gates.new_empty(*entries, FACTORS.value)
    matrices = qkv.new_empty(*entries, 2, CHUNK.value, CHUNK.value)
    _solve_kernel[(entries[0] * entries[1],)](
        qkv, gates, factors, matrices, layout.spans, layout.chunks, *sizes[:4], **SOLVE_CONFIG
    )
    stages = [upload(np.array(stage, np.int32), qkv.device) for stage in layout.stages]
    # Prompts pass their final states to continuations here, and later get the gradients back.
    boundaries = gates.new_empty(len(layout.spans), sizes.out_width, sizes.key_dim)

    states, deltas = qkv.new_empty(*entries, sizes.value_dim, sizes.key_dim), torch.empty_like(grad_mixed)
    launch = STATES_CONFIG | {"BLOCK_V": min(STATES_CONFIG["BLOCK_V"], sizes.value_dim)}
    for order in stages:
        _states_kernel[(len(order) * sizes.out_width // launch["BLOCK_V"],)](
            qkv, factors, matrices, states, deltas, boundaries, layout.spans, order, *sizes[:4], **launch
        )

    grad_states, grad_targets = torch.empty_like(states), torch.empty_like(deltas)
    launch = GRAD_STATES_CONFIG | {"BLOCK_V": min(GRAD_STATES_CONFIG["BLOCK_V"], sizes.value_dim)}
    for order in reversed(stages):
        _grad_states_kernel[(len(order) * sizes.out_width // launch["BLOCK_V"],)](
            qkv, factors, matrices, grad_mixed, grad_states, grad_targets, boundaries, layout.spans, order,
            *sizes[:4], **launch,
        )  # fmt: skip
    return Chunked(factors, matrices, states, grad_states, deltas, grad_targets)
