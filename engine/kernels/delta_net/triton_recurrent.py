"""The delta rule, one token at a time. Training, prefill and decoding all launch this one compiled kernel.

A program keeps the state of a block of one head's values in registers. Its tensors have five dimensions: the
threads that share a value, the threads that share a key, a thread's values, and a thread's keys in runs of
four. Every load and store spells out both dimensions of threads, so Triton 3.6 gives all of them the same
layout, and the loop needs neither shared memory nor barriers. Triton 3.9 assigns threads to the last
dimensions first, which is slower.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.delta_net.inputs import DeltaNetSizes

# The configuration sets the order of the sums and the layout of the state, so all launches must share it.
RECURRENT_CONFIG = {"THREAD_KEYS": 16, "THREAD_VALUES": 4, "PREFETCH_ROWS": 4, "num_warps": 4}


@triton.jit
def _state_pointer(address: tl.tensor) -> Any:
    return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def _sum_keys(x: tl.tensor) -> Any:
    in_thread = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1], x.shape[2], x.shape[3] * 4]), 3)
    return tl.sum(in_thread, 0, keep_dims=True)[:, :, :, None, None]


@triton.jit
def _load_token(
    queries: tl.tensor, values: tl.tensor, gates: tl.tensor, row: tl.tensor,
    KEY_WIDTH: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr,
) -> Any:  # fmt: skip
    query, gate = queries + row * CHANNELS, gates + row * (HEADS * 3)
    value = tl.load(values + row * CHANNELS)
    return tl.load(query), tl.load(query + KEY_WIDTH), value, tl.load(gate + HEADS), tl.load(gate + 2 * HEADS)


@triton.jit
def _prefetch(pointer: tl.tensor) -> None:
    """Start to bring memory into the cache. The assembler delays a real load until its registers are free."""
    code: tl.constexpr = "prefetch.global.L1 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [pointer.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@triton.jit(do_not_specialize_on_alignment=["runs"])
def _recurrent_kernel(
    qkv: tl.tensor, gates: tl.tensor, mixed: tl.tensor, runs: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr, THREAD_KEYS: tl.constexpr, THREAD_VALUES: tl.constexpr,
    PREFETCH_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = HEADS * VALUE_DIM // BLOCK_V
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_DIM
    KEY_LANES: tl.constexpr = KEY_DIM // THREAD_KEYS
    VALUE_LANES: tl.constexpr = BLOCK_V // THREAD_VALUES
    block, run = tl.program_id(0) % BLOCKS, runs + tl.program_id(0) // BLOCKS * 4
    first_row, length = tl.load(run), tl.load(run + 1).to(tl.int32)
    source, target = tl.load(run + 2), tl.load(run + 3)
    head = block // (VALUE_DIM // BLOCK_V)
    first_key = head // (HEADS // KEY_HEADS) * KEY_DIM

    key_lane = tl.arange(0, KEY_LANES)[:, None, None, None, None]
    value_lane = tl.arange(0, VALUE_LANES)[None, :, None, None, None]
    thread_value = tl.arange(0, THREAD_VALUES)[None, None, :, None, None]
    key_run = tl.arange(0, THREAD_KEYS // 4)[None, None, None, :, None]
    in_run = tl.arange(0, 4)[None, None, None, None, :]
    thread_run = thread_value * (THREAD_KEYS // 4) + key_run
    offsets = block * BLOCK_V * KEY_DIM + ((thread_run * VALUE_LANES + value_lane) * KEY_LANES + key_lane) * 4
    key_columns = first_key + (key_run * KEY_LANES + key_lane) * 4 + in_run
    value_columns = block * BLOCK_V + value_lane * THREAD_VALUES + thread_value
    key_columns, _ = tl.broadcast(key_columns, value_lane)
    value_columns, _ = tl.broadcast(value_columns, key_lane)
    queries, values = qkv + key_columns, qkv + 2 * KEY_WIDTH + value_columns
    # One column in each 32 bytes of a token's query, key and values.
    sector = tl.arange(0, 32)
    key_sectors = first_key + sector // 8 * KEY_WIDTH + sector * 16 % KEY_DIM
    sectors = tl.where(sector < 16, key_sectors, 2 * KEY_WIDTH + block * BLOCK_V + sector * 16 % BLOCK_V)

    state = tl.load(_state_pointer(source) + offsets + in_run, mask=source[None] != 0, other=0.0)
    if length > 0:
        token = _load_token(queries, values, gates + head, first_row, KEY_WIDTH, CHANNELS, HEADS)
        for step in range(length):
            query, key, value, beta, decay = token
            next_row = first_row + tl.minimum(step + 1, length - 1)
            token = _load_token(queries, values, gates + head, next_row, KEY_WIDTH, CHANNELS, HEADS)
            if PREFETCH_ROWS:
                later_row = first_row + tl.minimum(step + PREFETCH_ROWS, length - 1)
                _prefetch(qkv + later_row * CHANNELS + sectors)
                _prefetch(gates + later_row * (HEADS * 3) + head + (1 + sector % 2) * HEADS)
            key = key.to(tl.float32)
            delta = tl.fma(_sum_keys(state * key), -decay, value.to(tl.float32)) * beta
            state = tl.fma(key, delta, state * decay)
            out = mixed + (first_row + step) * (HEADS * VALUE_DIM) + value_columns
            tl.store(out, _sum_keys(state * query.to(tl.float32)), mask=key_lane == 0)
    tl.store(_state_pointer(target) + offsets + in_run, state, mask=target[None] != 0)


def recur(qkv: Tensor, gates: Tensor, mixed: Tensor, runs: Tensor, sizes: DeltaNetSizes) -> None:
    """Write the rows of `mixed` that `runs` covers.

    A row of `runs` has four int64 fields: the first row, the length, and the addresses of the initial and of
    the final state. With an address of 0, the initial state is zero, or the final state is dropped.
    """
    keys = min(RECURRENT_CONFIG["THREAD_KEYS"], sizes.key_dim)
    warp_values = 32 * keys * RECURRENT_CONFIG["THREAD_VALUES"] // sizes.key_dim
    block = min(RECURRENT_CONFIG["num_warps"] * warp_values, sizes.value_dim)
    launch = RECURRENT_CONFIG | {"THREAD_KEYS": keys, "num_warps": triton.cdiv(block, warp_values)}
    if not qkv.is_cuda:
        launch["PREFETCH_ROWS"] = 0  # the interpreter runs no assembly
    _recurrent_kernel[(len(runs) * sizes.out_width // block,)](
        qkv, gates, mixed, runs, *sizes[:4], block, **launch, enable_fp_fusion=True
    )
