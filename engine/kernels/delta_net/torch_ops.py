"""Gated DeltaNet in plain torch. Training, prefill and decoding share one recurrence, and so their bits.

The results are [tokens, value_heads * value_dim], after the gated norm. A head's recurrent state is
[value_dim, key_dim], because torch sums a last dimension in the same order for any batch and thread count.
The backward pass differentiates the chunked form of the recurrence, one group of spans at a time.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.engine.kernels.delta_net.inputs import L2_NORM_EPS, DeltaNetSizes, DeltaNetState, DeltaNetWeights
from rlctl.engine.kernels.packing import Packing, Span

_CHUNK = 64
_CPU_BATCH_FLOATS = 2**19  # the states that advance together stay in a CPU's cache


class _Tokens(NamedTuple):
    """The inputs of the recurrence, in float32. Each is [tokens, value_heads, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    log_decay: Tensor


def state_floats(sizes: DeltaNetSizes, dtype: torch.dtype) -> int:
    """Return the size of a head's recurrent state."""
    return sizes.key_dim * sizes.value_dim


def _sigmoid(x: Tensor) -> Tensor:
    """A batch-invariant sigmoid. The clamp keeps the gradient finite."""
    return (x.clamp(min=-80).neg().exp() + 1).reciprocal()


def _softplus(x: Tensor) -> Tensor:
    return torch.where(x > 20, x, x.clamp(max=20).exp().log1p())


def _convolve(window: Tensor, conv: Tensor) -> Tensor:
    """Apply the convolution and SiLU to [..., taps - 1 + tokens, channels]."""
    taps = conv.float().T.contiguous()
    window, length = window.float(), window.shape[-2] - len(taps) + 1
    total = window[..., :length, :] * taps[0]
    for tap in range(1, len(taps)):
        total = total + window[..., tap : tap + length, :] * taps[tap]
    return total * _sigmoid(total)


def _tokens(convolved: Tensor, projected: Tensor, weights: DeltaNetWeights) -> _Tokens:
    sizes = weights.sizes
    query_key = convolved[:, : -sizes.out_width].unflatten(1, (-1, sizes.key_dim))
    query_key = query_key / ((query_key * query_key).sum(2, keepdim=True) + L2_NORM_EPS).sqrt()
    query, key = query_key.repeat_interleave(sizes.value_heads // sizes.key_heads, 1).chunk(2, 1)
    value = convolved[:, -sizes.out_width :].unflatten(1, (-1, sizes.value_dim))
    beta_logit, decay_logit = projected[:, -2 * sizes.value_heads :].float().chunk(2, 1)
    log_decay = -weights.a_log.float().exp() * _softplus(decay_logit + weights.dt_bias.float())
    return _Tokens(query * sizes.key_dim**-0.5, key, value, _sigmoid(beta_logit), log_decay)


def _gated_norm(mixed: Tensor, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
    sizes = weights.sizes
    gate = projected[:, sizes.channels : sizes.channels + sizes.out_width].float()
    rms = ((mixed * mixed).sum(2, keepdim=True) / sizes.value_dim + weights.eps).sqrt()
    return ((mixed / rms * weights.norm.float()).flatten(1) * (gate * _sigmoid(gate))).to(projected.dtype)


def _recur(tokens: _Tokens, lengths: list[int], states: Tensor, entries: Tensor) -> Tensor:
    """Run the delta rule over sequences that lie end to end. Sequence i updates `states[entries[i]]`."""
    query, key, value, beta, log_decay = tokens
    decay, mixed = log_decay.exp(), value.new_empty(value.shape)
    first_rows = torch.tensor([0, *lengths], device=key.device).cumsum(0)
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    batch_size = max(1, _CPU_BATCH_FLOATS // states[0].numel() if key.is_cpu else len(lengths))
    for start in range(0, len(lengths), batch_size):
        batch = longest_first[start : start + batch_size]
        batch_states = states[entries[batch]].unflatten(2, (-1, key.shape[2]))
        scratch, batch_rows, active = torch.empty_like(batch_states), first_rows[batch], len(batch)
        for step in range(lengths[batch[0]]):
            while lengths[batch[active - 1]] <= step:
                active -= 1
            state, product, rows = batch_states[:active], scratch[:active], batch_rows[:active] + step
            step_key = key[rows, :, None]
            state *= decay[rows, :, None, None]
            delta = (value[rows] - torch.mul(state, step_key, out=product).sum(3)) * beta[rows, :, None]
            state += torch.mul(delta[..., None], step_key, out=product)
            mixed[rows] = torch.mul(state, query[rows, :, None], out=product).sum(3)
        states[entries[batch]] = batch_states.flatten(2)
    return mixed


def _advance(
    projected: Tensor, weights: DeltaNetWeights, spans: list[Span], entries: list[int], state: DeltaNetState
) -> list[Tensor]:
    """Return the result of each span, which starts from its entry of `state` and updates that entry."""
    pieces = [projected[span.first_row : span.first_row + span.length] for span in spans]
    convolved = []
    for piece, entry in zip(pieces, entries, strict=True):
        window = torch.cat([state.conv[entry], piece[:, : len(weights.conv)]])
        state.conv[entry] = window[len(piece) :]
        convolved.append(_convolve(window, weights.conv))
    rows, lengths = torch.cat(pieces), [span.length for span in spans]
    tokens = _tokens(torch.cat(convolved), rows, weights)
    mixed = _recur(tokens, lengths, state.recurrent, torch.tensor(entries, device=rows.device))
    return list(_gated_norm(mixed, rows, weights).split(lengths))


@torch.no_grad()
def prefill(
    projected: Tensor, weights: DeltaNetWeights, packing: Packing, initial: DeltaNetState | None
) -> tuple[Tensor, DeltaNetState]:
    """Return the result, and the final state of each of `packing.spans`.

    Span i starts from `initial[i]`. Without `initial`, a continuation starts from its prompt's final state.
    """
    spans, sizes = packing.spans, weights.sizes
    if initial is not None:
        state = DeltaNetState(initial.conv.clone(), initial.recurrent.clone())
        return torch.cat(_advance(projected, weights, spans, list(range(len(spans))), state)), state
    state = DeltaNetState(
        projected.new_zeros(len(spans), sizes.taps - 1, sizes.channels),
        projected.new_zeros(
            len(spans), sizes.value_heads, sizes.key_dim * sizes.value_dim, dtype=torch.float32
        ),
    )
    prompts = {span.first_row: index for index, span in enumerate(spans) if not span.prefix_len}
    continuations = [index for index, span in enumerate(spans) if span.prefix_len]
    results: dict[int, Tensor] = {}
    for entries in filter(None, (list(prompts.values()), continuations)):
        sources = [
            prompts[spans[entry].prompt_row] if spans[entry].prefix_len else entry for entry in entries
        ]
        for field in state:
            field[entries] = field[sources]
        outs = _advance(projected, weights, [spans[entry] for entry in entries], entries, state)
        results.update(zip(entries, outs, strict=True))
    return torch.cat([results[index] for index in range(len(spans))]), state


@torch.no_grad()
def decode(projected: Tensor, weights: DeltaNetWeights, cache: DeltaNetState, slots: Tensor) -> Tensor:
    """Advance entry `slots[row]` of the cache by each row's token. The dummy slot 0 gives zeros."""
    out = projected.new_zeros(len(projected), weights.sizes.out_width)
    live = slots.nonzero()[:, 0]
    if len(live):
        rows, entries = projected[live], slots[live].long()
        window = torch.cat([cache.conv[entries], rows[:, None, : len(weights.conv)]], 1)
        cache.conv[entries] = window[:, 1:]
        tokens = _tokens(_convolve(window, weights.conv)[:, 0], rows, weights)
        out[live] = _gated_norm(_recur(tokens, [1] * len(live), cache.recurrent, entries), rows, weights)
    return out


def _chunked(tokens: _Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `_recur` for one sequence by matmuls. Return its result and its final state."""
    length = len(tokens.key)
    query, key, value, beta, log_decay = (
        F.pad(torch.atleast_3d(field), (0, 0, 0, 0, 0, -length % _CHUNK))
        .unflatten(0, (-1, _CHUNK))
        .transpose(1, 2)
        for field in tokens
    )
    # Entry (i, j) sums the tokens after j up to i. A difference of running sums would lose small terms.
    between = log_decay.expand(-1, -1, -1, _CHUNK).tril(-1).cumsum(2).exp().tril()
    from_start = log_decay.cumsum(2).exp()
    identity = torch.eye(_CHUNK, device=key.device)
    overlap = (beta * between * (key @ key.mT)).tril(-1)
    solver = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True) * beta.mT
    scores, keys_at_end = between * (query @ key.mT), key * between[:, :, -1, :, None]
    chunks = (query * from_start, key * from_start, value, solver, scores, keys_at_end, from_start[:, :, -1:])
    results = []
    for reader, predictor, target, solve, mix, writer, decay in zip(*chunks, strict=True):
        delta = solve @ (target - predictor @ state.mT)
        results.append(reader @ state.mT + mix @ delta)
        state = state * decay + delta.mT @ writer
    return torch.cat(results, 1).transpose(0, 1)[:length], state


def _differentiable(projected: Tensor, weights: DeltaNetWeights, lengths: list[int]) -> Tensor:
    """Compute the result for the rows of a prompt and of its continuations."""
    sizes = weights.sizes
    history = projected.new_zeros(sizes.taps - 1, sizes.channels)
    state = projected.new_zeros(sizes.value_heads, sizes.value_dim, sizes.key_dim)
    results: list[Tensor] = []
    for rows in projected.split(lengths):
        window = torch.cat([history, rows[:, : sizes.channels]])
        mixed, final = _chunked(_tokens(_convolve(window, weights.conv), rows, weights), state)
        if not results:
            history, state = window[len(rows) :], final
        results.append(_gated_norm(mixed, rows, weights))
    return torch.cat(results)


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, packing: Packing, eps: float, key_heads: int, projected: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.save_for_backward(projected, *parameters)
        ctx.packing, ctx.eps, ctx.key_heads = packing, eps, key_heads
        conv, a_log, dt_bias, norm = parameters
        return prefill(projected, DeltaNetWeights(conv, a_log, dt_bias, norm, eps, key_heads), packing, None)[
            0
        ]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        projected, *parameters = ctx.saved_tensors
        leaves = [
            parameter.detach().float().requires_grad_(needed)
            for parameter, needed in zip(parameters, ctx.needs_input_grad[4:], strict=True)
        ]
        conv, a_log, dt_bias, norm = leaves
        weights = DeltaNetWeights(conv, a_log, dt_bias, norm, ctx.eps, ctx.key_heads)
        groups: dict[int, list[int]] = {}
        for span in ctx.packing.spans:
            if span.length:
                groups.setdefault(span.prompt_row if span.prefix_len else span.first_row, []).append(
                    span.length
                )
        grad_projected = torch.empty_like(projected)
        for first_row, lengths in groups.items():
            rows = slice(first_row, first_row + sum(lengths))
            group = projected[rows].detach().float().requires_grad_()
            with torch.enable_grad():
                out = _differentiable(group, weights, lengths)
            torch.autograd.backward(out, grad_out[rows].float())
            assert group.grad is not None
            grad_projected[rows] = group.grad
        return None, None, None, grad_projected, *(leaf.grad for leaf in leaves)


def packed(projected: Tensor, weights: DeltaNetWeights, packing: Packing) -> Tensor:
    """Compute `prefill` without an initial state, differentiably. Autograd keeps only the inputs."""
    out: Tensor = _Packed.apply(  # type: ignore[no-untyped-call]
        packing, weights.eps, weights.key_heads, projected, *weights.parameters()
    )
    return out
