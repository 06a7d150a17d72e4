"""The delta rule's forward pass for one head and one short chunk. Training, prefill and decoding share it.

This is the chunked form of `triton_chunk_states.py`, but a chunk has SUBCHUNK tokens and is aligned to the
sequence's start. A token's result depends only on the state at its chunk's start and on the chunk's tokens up
to itself. So decoding runs a partial chunk, with zeros for the later tokens, and gets the bits of training.
Every sum is an MMA or a sum of integers, and FP fusion is off, so no result depends on a tile's layout.

The state accumulates in float32, and a matmul reads a copy in the model's dtype. Decoding is bound by memory
traffic, and only the last token of a chunk touches the float32 state.

In memory, a head has the gates and the count of its pending tokens, the float32 state, the rounded state, and
the pending tokens' keys and values. The pending tokens are those of the chunk that is not yet complete.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from rlctl.engine.kernels.delta_net.inputs import DeltaNetSizes
from rlctl.engine.kernels.delta_net.triton_layout import decay_between, solve
from rlctl.engine.kernels.triton_target import as_pointer

SUBCHUNK = tl.constexpr(16)
_HEADER_FLOATS = tl.constexpr(4 * SUBCHUNK)
# The logarithms of the decays are summed in fixed point. With these limits, a chunk's sum fits in 32 bits.
_MIN_LOG_DECAY, _LOG_UNITS = tl.constexpr(-30.0), tl.constexpr(2.0**22)


class Fields(NamedTuple):
    """Pointers to the parts of a head's state."""

    gates: tl.tensor
    """[2, SUBCHUNK]: the logarithm of the decay, and beta."""
    pending_count: tl.tensor
    state: tl.tensor
    """[value_dim, key_dim]."""
    rounded: tl.tensor
    pending_keys: tl.tensor
    """[SUBCHUNK, key_dim]."""
    pending_values: tl.tensor


class Chunk(NamedTuple):
    """The terms of a chunk that do not depend on the state. The two matrices are transposed."""

    query: tl.tensor
    key: tl.tensor
    beta: tl.tensor
    log_from_start: tl.tensor
    solver: tl.tensor
    scores: tl.tensor


def state_floats(sizes: DeltaNetSizes, dtype: torch.dtype) -> int:
    """Return the size of a head's `Fields`."""
    state, pending = sizes.key_dim * sizes.value_dim, SUBCHUNK.value * (sizes.key_dim + sizes.value_dim)
    return int(_HEADER_FLOATS.value + state + (state + pending) * dtype.itemsize // 4)


@triton.jit
def find_fields(address: tl.tensor, like: tl.tensor, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr) -> Any:
    gates = as_pointer(address, tl.float32)
    state = gates + _HEADER_FLOATS
    rounded = (state + KEY_DIM * VALUE_DIM).to(like.dtype)
    keys = rounded + KEY_DIM * VALUE_DIM
    return Fields(gates, gates + 2 * SUBCHUNK, state, rounded, keys, keys + SUBCHUNK * KEY_DIM)


@triton.jit
def load_tokens(
    pending: tl.tensor, new: tl.tensor, is_pending: tl.tensor, is_new: tl.tensor, column: tl.tensor
) -> Any:
    """Load a row for each token. `pending` points to the rows in the state, and `new` to the input's."""
    rows = tl.where(is_pending, pending, new)
    return tl.load(rows[:, None] + column[None, :], (is_pending | is_new)[:, None], 0.0)


@triton.jit
def load_gates(
    fields: Fields, new: tl.tensor, is_pending: tl.tensor, is_new: tl.tensor, HEADS: tl.constexpr
) -> Any:
    pending, valid = fields.gates + tl.arange(0, SUBCHUNK), is_pending | is_new
    log_decay = tl.load(tl.where(is_pending, pending, new), valid, 0.0)
    return log_decay, tl.load(tl.where(is_pending, pending + SUBCHUNK, new + HEADS), valid, 0.0)


@triton.jit
def prepare_chunk(query: tl.tensor, key: tl.tensor, log_decay: tl.tensor, beta: tl.tensor) -> Any:
    units = (tl.maximum(log_decay, _MIN_LOG_DECAY) * _LOG_UNITS - 0.5).to(tl.int32)
    log_from_start = tl.cumsum(units, 0).to(tl.float32) * (1 / _LOG_UNITS)
    beta = tl.where(log_decay == log_decay, beta, log_decay)  # the integers would hide a NaN
    between = decay_between(log_from_start)
    scores = (tl.dot(query, tl.trans(key)) * between).to(key.dtype)
    return Chunk(query, key, beta, log_from_start, tl.trans(solve(key, beta, between)), tl.trans(scores))


@triton.jit
def mix_chunk(chunk: Chunk, rounded: tl.tensor, value: tl.tensor) -> Any:
    """Return the results and the deltas of some of the state's rows. The tokens are the columns of both."""
    from_start = tl.exp(chunk.log_from_start)[None, :]
    recalled = tl.dot(rounded, tl.trans(chunk.key)) * from_start
    target = (tl.trans(value).to(tl.float32) - recalled) * chunk.beta[None, :]
    delta = tl.dot(target.to(rounded.dtype), chunk.solver)
    from_state = tl.dot(rounded, tl.trans(chunk.query)) * from_start
    return tl.dot(delta.to(rounded.dtype), chunk.scores, from_state), delta


@triton.jit
def advance_state(chunk: Chunk, state: tl.tensor, delta: tl.tensor, is_complete: tl.tensor) -> Any:
    """Return the state after a complete chunk. A partial chunk leaves the state as it is."""
    log_total = tl.min(chunk.log_from_start)
    to_end = tl.where(is_complete, tl.exp(log_total - chunk.log_from_start), 0.0)
    decay = tl.where(is_complete, tl.exp(log_total), 1.0)
    return tl.dot((delta * to_end[None, :]).to(chunk.key.dtype), chunk.key, state * decay)
