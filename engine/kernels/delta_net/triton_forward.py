"""The delta rule's forward kernels: for runs of tokens, and for the one new token of a decode step."""

import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.delta_net.inputs import DeltaNetSizes
from rlctl.engine.kernels.delta_net.triton_subchunk import (
    SUBCHUNK,
    advance_state,
    find_fields,
    load_gates,
    load_tokens,
    mix_chunk,
    prepare_chunk,
    state_floats,
)
from rlctl.engine.kernels.triton_target import DependentLaunch, wait_for_previous_kernel

# With under 4 warps, both use the `mma.sync` instructions. `triton_chunk_states.py` says why that matters.
RUNS_CONFIG = {"BLOCK_V": 64, "num_warps": 2, "num_stages": 2}
DECODE_CONFIG = {"BLOCK_V": 16, "num_warps": 1}


@triton.jit(do_not_specialize_on_alignment=["runs"])
def _runs_kernel(
    qkv: tl.tensor, gates: tl.tensor, mixed: tl.tensor, runs: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    STATE_BYTES: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps BLOCK_V rows of a head's state in registers, and goes through a run's chunks."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    BLOCKS: tl.constexpr = VALUE_DIM // BLOCK_V
    head, run = tl.program_id(0) // BLOCKS % HEADS, runs + tl.program_id(0) // (BLOCKS * HEADS) * 4
    source, target = tl.load(run + 2), tl.load(run + 3)
    initial = find_fields(source + head * STATE_BYTES, qkv, KEY_DIM, VALUE_DIM)
    count = tl.load(initial.pending_count, source != 0, 0.0).to(tl.int32)
    # Tokens are numbered from the first pending token.
    first_row, end = tl.load(run) - count, count + tl.load(run + 1).to(tl.int32)
    token, key_column = tl.arange(0, SUBCHUNK), tl.arange(0, KEY_DIM)
    column = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM
    keys, values = queries + KEY_HEADS * KEY_DIM, qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM
    pending_keys = initial.pending_keys + token * KEY_DIM
    pending_values = initial.pending_values + token * VALUE_DIM

    in_state = column[:, None] * KEY_DIM + key_column[None, :]
    state = tl.load(initial.state + in_state, source[None] != 0, 0.0)
    for start in range(0, end, SUBCHUNK):
        row, is_pending = first_row + start + token, start + token < count
        is_new = ~is_pending & (start + token < end)
        query = tl.load(queries + row[:, None] * CHANNELS + key_column[None, :], is_new[:, None], 0.0)
        key = load_tokens(pending_keys, keys + row * CHANNELS, is_pending, is_new, key_column)
        value = load_tokens(pending_values, values + row * CHANNELS, is_pending, is_new, column)
        log_decay, beta = load_gates(initial, gates + row * (2 * HEADS) + head, is_pending, is_new, HEADS)
        chunk = prepare_chunk(query, key, log_decay, beta)
        out, delta = mix_chunk(chunk, state.to(key.dtype), value)
        tl.store(mixed + (row[None, :] * HEADS + head) * VALUE_DIM + column[:, None], out, is_new[None, :])
        state = advance_state(chunk, state, delta, end - start >= SUBCHUNK)

    if target != 0:
        final = find_fields(target + head * STATE_BYTES, qkv, KEY_DIM, VALUE_DIM)
        tl.store(final.state + in_state, state)
        tl.store(final.rounded + in_state, state)
        left = end // SUBCHUNK * SUBCHUNK + token
        row, is_pending, is_new = first_row + left, left < count, (left >= count) & (left < end)
        value = load_tokens(pending_values, values + row * CHANNELS, is_pending, is_new, column)
        tl.store(final.pending_values + token[:, None] * VALUE_DIM + column[None, :], value)
        if tl.program_id(0) % BLOCKS == 0:
            key = load_tokens(pending_keys, keys + row * CHANNELS, is_pending, is_new, key_column)
            tl.store(final.pending_keys + token[:, None] * KEY_DIM + key_column[None, :], key)
            log_decay, beta = load_gates(initial, gates + row * (2 * HEADS) + head, is_pending, is_new, HEADS)
            tl.store(final.gates + token, log_decay)
            tl.store(final.gates + SUBCHUNK + token, beta)
            tl.store(final.pending_count, end % SUBCHUNK)


@DependentLaunch
@triton.jit(do_not_specialize_on_alignment=["address", "slots"])
def _decode_rule_kernel(
    qkv: tl.tensor, gates: tl.tensor, mixed: tl.tensor, address: tl.tensor, slots: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    STATE_BYTES: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """A program adds a token to a head's pending chunk, and goes through the rows of the state."""
    wait_for_previous_kernel()
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    row, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    slot, outputs = tl.load(slots + row).to(tl.int64), mixed + (row * HEADS + head) * VALUE_DIM
    if slot == 0:
        tl.store(outputs + tl.arange(0, VALUE_DIM), 0.0)
        return
    fields = find_fields(tl.load(address) + (slot * HEADS + head) * STATE_BYTES, qkv, KEY_DIM, VALUE_DIM)
    count = tl.load(fields.pending_count).to(tl.int32)
    token, key_column = tl.arange(0, SUBCHUNK), tl.arange(0, KEY_DIM)
    is_pending, is_new = token < count, token == count
    queries = qkv + row * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM
    values = qkv + row * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM
    pending_keys = fields.pending_keys + token * KEY_DIM
    pending_values = fields.pending_values + token * VALUE_DIM
    query = tl.load(tl.broadcast_to(queries + key_column[None, :], [SUBCHUNK, KEY_DIM]), is_new[:, None], 0.0)
    key = load_tokens(pending_keys, queries + KEY_HEADS * KEY_DIM, is_pending, is_new, key_column)
    log_decay, beta = load_gates(fields, gates + row * (2 * HEADS) + head, is_pending, is_new, HEADS)
    new_value = tl.load(values + tl.arange(0, VALUE_DIM))
    tl.debug_barrier()  # one thread overwrites the count, which all of them read
    tl.store(fields.pending_count, (count + 1) % SUBCHUNK)
    tl.store(fields.gates + token, log_decay, is_new)
    tl.store(fields.gates + SUBCHUNK + token, beta, is_new)
    tl.store(pending_keys[:, None] + key_column[None, :], key, is_new[:, None])
    tl.store(fields.pending_values + count * VALUE_DIM + tl.arange(0, VALUE_DIM), new_value)

    chunk = prepare_chunk(query, key, log_decay, beta)
    for COMPLETES in tl.static_range(2):  # the loop is compiled twice, as a branch would stop its pipelining
        if (count == SUBCHUNK - 1) == (COMPLETES == 1):
            for start in tl.range(0, VALUE_DIM, BLOCK_V, num_stages=2 if COMPLETES else 3):
                column = start + tl.arange(0, BLOCK_V)
                in_state = column[:, None] * KEY_DIM + key_column[None, :]
                state = tl.load((fields.state if COMPLETES else fields.rounded) + in_state)
                value = load_tokens(pending_values, values, is_pending, is_new, column)
                out, delta = mix_chunk(chunk, state.to(key.dtype), value)
                tl.store(outputs + column, tl.sum(tl.where(is_new[None, :], out, 0.0), 1))
                if COMPLETES:
                    state = advance_state(chunk, state, delta, True)
                    tl.store(fields.state + in_state, state)
                    tl.store(fields.rounded + in_state, state)


def _launch_options(config: dict[str, int], qkv: Tensor, sizes: DeltaNetSizes) -> dict[str, int]:
    return config | {
        "STATE_BYTES": 4 * state_floats(sizes, qkv.dtype),
        "BLOCK_V": min(config["BLOCK_V"], sizes.value_dim),
        "enable_fp_fusion": False,
    }


def mix_runs(qkv: Tensor, gates: Tensor, mixed: Tensor, runs: Tensor, sizes: DeltaNetSizes) -> None:
    """Write the rows of `mixed` that `runs` covers.

    A row of `runs` has four int64 fields: the first row, the length, and the addresses of the initial and of
    the final state, which must differ. With an address of 0, the initial state is zero, or the final state is
    dropped.
    """
    options = _launch_options(RUNS_CONFIG, qkv, sizes)
    programs = len(runs) * sizes.out_width // options["BLOCK_V"]
    _runs_kernel[(programs,)](qkv, gates, mixed, runs, *sizes[:4], **options)


def mix_decode(qkv: Tensor, gates: Tensor, address: Tensor, slots: Tensor, sizes: DeltaNetSizes) -> Tensor:
    """Advance the cached state of each row by the row's token. A row of the dummy slot gets zeros."""
    mixed = qkv.new_empty(len(qkv), sizes.out_width)
    _decode_rule_kernel[(len(qkv) * sizes.value_heads,)](
        qkv, gates, mixed, address, slots, *sizes[:4], **_launch_options(DECODE_CONFIG, qkv, sizes)
    )
    return mixed
