"""The delta rule, one token at a time. Training, prefill and decoding all launch this one compiled kernel.

A program keeps the state of a block of one head's values in registers, as a tuple of parts that each have
some of the keys. A part has four dimensions: the threads that share a value, the threads that share a key, a
thread's values, and four of a thread's keys. Every load and store spells out both dimensions of threads, so
Triton gives all of them the same layout, and the loop needs neither shared memory nor barriers.

The true state is the stored state times a scalar, `scale`. A token's decay multiplies only that scalar, until
the scalar is so small that it is folded into the state.

Decoding is bound by the memory traffic of the state, so most decode steps read the state and do not write it.
Such a step appends its rank-one update to the block, and later steps replay the updates with the same
arithmetic. Replaying is bound by arithmetic, so the blocks take turns at writing, and the two overlap.

In memory, a block has its state, room for the deferred updates, and then their count, the count at which to
write, and `scale`. An update has its deltas, its decay and its key.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.delta_net.inputs import DeltaNetSizes
from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

# The configuration sets the order of the sums and the layout of the state, so all launches must share it.
RECURRENT_CONFIG = {"THREAD_KEYS": 16, "THREAD_VALUES": 8, "DEFERRED": 5, "num_warps": 2}
_PREFETCH_ROWS = 4
# From 3.7 on, Triton assigns threads to the last dimensions first, so the first and the third are swapped.
_KEY_AXIS = tl.constexpr(0 if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7) else 2)
_SCALAR_FLOATS = tl.constexpr(16)  # the room for scalars, which keeps what follows aligned
_MIN_SCALE = tl.constexpr(2.0**-60)  # deltas are divided by `scale`, and must not overflow
MIN_DECAY = _MIN_SCALE
"""A stronger decay must be rounded up to this, so that `scale` is never 0."""


@triton.jit
def _state_pointer(address: tl.tensor) -> Any:
    return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def _update_pointers(update: tl.tensor, qkv: tl.tensor, BLOCK_V: tl.constexpr) -> Any:
    """Return pointers to a deferred update's deltas, to its decay and to its key."""
    return update, update + BLOCK_V, (update + BLOCK_V + _SCALAR_FLOATS).to(qkv.dtype)


@triton.jit
def _load_parts(pointers: tl.tensor, STRIDE: tl.constexpr, PARTS: tl.constexpr) -> Any:
    parts = ()  # type: tuple[Any, ...]
    for part in tl.static_range(PARTS):
        parts += (tl.load(pointers + part * STRIDE),)
    return parts


@triton.jit
def _store_parts(pointers: tl.tensor, parts: tl.tuple, STRIDE: tl.constexpr, mask: tl.tensor) -> None:
    for part in tl.static_range(len(parts)):
        tl.store(pointers + part * STRIDE, parts[part], mask)


@triton.jit
def _read_state(state: tl.tuple, key: tl.tuple) -> Any:
    """Multiply the state by a key or a query.

    Every thread must get the same sum, so the kernel runs without FP fusion, which would leave a thread's own
    product unrounded. The parts are not reshaped into one: Triton 3.6 then sums over the wrong threads.
    """
    total = state[0] * key[0].to(tl.float32)
    for part in tl.static_range(1, len(state)):
        total = tl.fma(state[part], key[part].to(tl.float32), total)
    return tl.sum(tl.sum(total, 3, keep_dims=True), _KEY_AXIS, keep_dims=True)


@triton.jit
def _decay_state(state: tl.tuple, scale: tl.tensor, decay: tl.tensor) -> Any:
    """The loop runs at most once. With an `if`, the assembler would issue its multiplications in any case."""
    scale *= decay
    while (scale < _MIN_SCALE) & (scale > 0):
        smaller = ()  # type: tuple[Any, ...]
        for part in tl.static_range(len(state)):
            smaller += (state[part] * _MIN_SCALE,)
        state, scale = smaller, scale * (1 / _MIN_SCALE)
    return state, scale


@triton.jit
def _update_state(state: tl.tuple, key: tl.tuple, delta: tl.tensor) -> Any:
    updated = ()  # type: tuple[Any, ...]
    for part in tl.static_range(len(state)):
        updated += (tl.fma(key[part].to(tl.float32), delta, state[part]),)
    return updated


@triton.jit
def _load_token(
    queries: tl.tensor, values: tl.tensor, gates: tl.tensor, row: tl.tensor,
    KEY_WIDTH: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr,
) -> Any:  # fmt: skip
    """Return a token's query, key, value, beta and decay."""
    query = _load_parts(queries + row * CHANNELS, queries.shape[_KEY_AXIS] * 4, PARTS)
    key = _load_parts(queries + row * CHANNELS + KEY_WIDTH, queries.shape[_KEY_AXIS] * 4, PARTS)
    gate = gates + row * (HEADS * 3)
    return query, key, tl.load(values + row * CHANNELS), tl.load(gate + HEADS), tl.load(gate + 2 * HEADS)


@triton.jit
def _prefetch(pointer: tl.tensor) -> None:
    """Start to bring memory into the cache. The assembler delays a real load until its registers are free."""
    code: tl.constexpr = "prefetch.global.L1 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [pointer.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@DependentLaunch
@triton.jit(do_not_specialize_on_alignment=["runs"])
def _recurrent_kernel(
    qkv: tl.tensor, gates: tl.tensor, mixed: tl.tensor, runs: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr, THREAD_KEYS: tl.constexpr, THREAD_VALUES: tl.constexpr, DEFERRED: tl.constexpr,
    UPDATE_FLOATS: tl.constexpr, BLOCK_FLOATS: tl.constexpr, PREFETCH_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    BLOCKS: tl.constexpr = HEADS * VALUE_DIM // BLOCK_V
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_DIM
    KEY_LANES: tl.constexpr = KEY_DIM // THREAD_KEYS
    VALUE_LANES: tl.constexpr = BLOCK_V // THREAD_VALUES
    PARTS: tl.constexpr = THREAD_KEYS // 4
    PART_FLOATS: tl.constexpr = BLOCK_V * KEY_LANES * 4
    UPDATES: tl.constexpr = PARTS * PART_FLOATS
    COUNT: tl.constexpr = UPDATES + DEFERRED * UPDATE_FLOATS
    block, run = tl.program_id(0) % BLOCKS, runs + tl.program_id(0) // BLOCKS * 4
    first_row, length = tl.load(run), tl.load(run + 1).to(tl.int32)
    source, target = tl.load(run + 2), tl.load(run + 3)
    if length == 0:
        return
    head = block // (VALUE_DIM // BLOCK_V)
    first_key = head // (HEADS // KEY_HEADS) * KEY_DIM

    key_lane = tl.expand_dims(tl.arange(0, KEY_LANES), (1, 2 - _KEY_AXIS, 3))
    value_lane = tl.arange(0, VALUE_LANES)[None, :, None, None]
    thread_value = tl.expand_dims(tl.arange(0, THREAD_VALUES), (1, _KEY_AXIS, 3))
    thread_key = tl.arange(0, 4)[None, None, None, :]
    offsets = ((thread_value * VALUE_LANES + value_lane) * KEY_LANES + key_lane) * 4 + thread_key
    key_columns, _ = tl.broadcast(key_lane * 4 + thread_key, value_lane)
    value_columns, _ = tl.broadcast(value_lane * THREAD_VALUES + thread_value, key_lane)
    queries, values = qkv + first_key + key_columns, qkv + 2 * KEY_WIDTH + block * BLOCK_V + value_columns
    # One column in each 32 bytes of a token's query, key and values.
    sector = tl.arange(0, 32)
    key_sectors = first_key + sector // 8 * KEY_WIDTH + sector * 16 % KEY_DIM
    sectors = tl.where(sector < 16, key_sectors, 2 * KEY_WIDTH + block * BLOCK_V + sector * 16 % BLOCK_V)

    initial = _state_pointer(source) + block * BLOCK_FLOATS
    deferred = tl.load(initial + COUNT, source != 0, 0.0).to(tl.int32)
    limit = tl.load(initial + COUNT + 1, source != 0, 0.0)
    scale = tl.load(initial + COUNT + 2, source != 0, 1.0)
    state = ()  # type: tuple[Any, ...]
    for part in tl.static_range(PARTS):
        state += (tl.load(initial + part * PART_FLOATS + offsets, source[None] != 0, 0.0),)
    token = _load_token(queries, values, gates + head, first_row, KEY_WIDTH, CHANNELS, HEADS, PARTS)
    if PREFETCH_ROWS and deferred > 0:
        _prefetch(initial + UPDATES + tl.minimum(tl.arange(0, 128) * 8, deferred * UPDATE_FLOATS - 1))
    for index in range(deferred):
        deltas, decays, keys = _update_pointers(initial + UPDATES + index * UPDATE_FLOATS, qkv, BLOCK_V)
        earlier_key = _load_parts(keys + key_columns, KEY_LANES * 4, PARTS)
        earlier_delta = tl.load(deltas + value_columns)
        state, scale = _decay_state(state, scale, tl.load(decays))
        state = _update_state(state, earlier_key, earlier_delta)

    delta = tl.zeros(value_columns.shape, tl.float32)
    for step in range(length):
        query, key, value, beta, decay = token
        next_row = first_row + tl.minimum(step + 1, length - 1)
        token = _load_token(queries, values, gates + head, next_row, KEY_WIDTH, CHANNELS, HEADS, PARTS)
        if PREFETCH_ROWS:
            later_row = first_row + tl.minimum(step + PREFETCH_ROWS, length - 1)
            _prefetch(qkv + later_row * CHANNELS + sectors)
            _prefetch(gates + later_row * (HEADS * 3) + head + (1 + sector % 2) * HEADS)
        state, scale = _decay_state(state, scale, decay)
        delta = tl.fma(_read_state(state, key), -scale, value.to(tl.float32)) * (beta / scale)
        state = _update_state(state, key, delta)
        out = mixed + (first_row + step) * (HEADS * VALUE_DIM) + block * BLOCK_V + value_columns
        tl.store(out, _read_state(state, query) * scale, mask=key_lane == 0)

    final = _state_pointer(target) + block * BLOCK_FLOATS
    is_decoding = (source == target) & (target != 0) & (length == 1)
    tl.debug_barrier()  # one thread overwrites the scalars, which all of them read
    if is_decoding & (deferred < limit):
        deltas, decays, keys = _update_pointers(final + UPDATES + deferred * UPDATE_FLOATS, qkv, BLOCK_V)
        tl.store(deltas + value_columns, delta, mask=key_lane == 0)
        _store_parts(keys + key_columns, token[1], KEY_LANES * 4, value_lane == 0)
        tl.store(decays, token[4])
        tl.store(final + COUNT, deferred + 1)
    elif target != 0:
        _store_parts(final + offsets, state, PART_FLOATS, None)
        tl.store(final + COUNT, 0)
        tl.store(final + COUNT + 1, tl.where(is_decoding, DEFERRED, block % (DEFERRED + 1)))
        tl.store(final + COUNT + 2, scale)


def _launch_config(sizes: DeltaNetSizes, dtype: torch.dtype) -> dict[str, int]:
    keys = min(RECURRENT_CONFIG["THREAD_KEYS"], sizes.key_dim)
    warp_values = 32 * keys * RECURRENT_CONFIG["THREAD_VALUES"] // sizes.key_dim
    block = min(RECURRENT_CONFIG["num_warps"] * warp_values, sizes.value_dim)
    update = block + _SCALAR_FLOATS.value + sizes.key_dim * dtype.itemsize // 4
    floats = block * sizes.key_dim + RECURRENT_CONFIG["DEFERRED"] * update + _SCALAR_FLOATS.value
    return RECURRENT_CONFIG | {
        "THREAD_KEYS": keys,
        "BLOCK_V": block,
        "UPDATE_FLOATS": update,
        "BLOCK_FLOATS": triton.cdiv(floats, 32) * 32,  # whole cache lines
        "num_warps": triton.cdiv(block, warp_values),
    }


def state_floats(sizes: DeltaNetSizes, dtype: torch.dtype) -> int:
    """Return the size of a head's recurrent state, with its deferred updates."""
    launch = _launch_config(sizes, dtype)
    return sizes.value_dim // launch["BLOCK_V"] * launch["BLOCK_FLOATS"]


def recur(qkv: Tensor, gates: Tensor, mixed: Tensor, runs: Tensor, sizes: DeltaNetSizes) -> None:
    """Write the rows of `mixed` that `runs` covers.

    A row of `runs` has four int64 fields: the first row, the length, and the addresses of the initial and of
    the final state. With an address of 0, the initial state is zero, or the final state is dropped.
    """
    launch = _launch_config(sizes, qkv.dtype)
    # Triton's interpreter runs no assembly.
    launch["PREFETCH_ROWS"] = 0 if triton.knobs.runtime.interpret else _PREFETCH_ROWS
    _recurrent_kernel[(len(runs) * sizes.out_width // launch["BLOCK_V"],)](
        qkv, gates, mixed, runs, *sizes[:4], **launch, enable_fp_fusion=False
    )
