"""Giving the device work without waiting for it: a prefill, or some tokens of decoding in a CUDA graph."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlctl.engine.devices import Device, upload
from rlctl.engine.inference.native.kv_cache import PagedKVCache
from rlctl.engine.inference.native.scheduler import Draft
from rlctl.engine.kernels.attention import PAGE
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.vocabulary import Choice, choose
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layer import Attend


class Burst(NamedTuple):
    """Tokens that the device has been told to write."""

    drafts: list[Draft]
    last_tokens: Tensor
    fetch: Callable[[], list[Tensor]]
    """Waits for the tokens, log-probabilities and entropies, each [drafts, tokens]."""


def _rounded_up(replies: int) -> int:
    """To the rows of a graph: 16, 32, 48, 64, 96, 128, 192 and so on. An idle row reads a single page."""
    unit = max(16, 1 << max(0, replies.bit_length() - 2))
    return -(-replies // unit) * unit


def _slots(draft: Draft, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    slots: NDArray[np.int64] = np.array(draft.pages)[positions // PAGE] * PAGE + positions % PAGE
    return slots


class ModelRunner:
    def __init__(
        self, model: LanguageModel, cache: PagedKVCache, device: Device, batch_size: int, table_width: int
    ) -> None:
        self._model, self._cache, self._device = model, cache, device
        self._graphs: dict[int, Callable[[], Choice]] = {}
        self._sizes = sorted({_rounded_up(replies) for replies in range(1, batch_size + 1)})
        rows = self._sizes[-1]
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=device.torch)
        self._positions = torch.zeros_like(self._tokens)
        self._table = self._tokens.new_zeros(rows, table_width, dtype=torch.int32)
        self._temperatures = self._tokens.new_ones(rows, dtype=torch.float32)
        self._uniforms = torch.zeros_like(self._temperatures)

    def prefill(self, groups: list[list[Draft]]) -> Burst:
        """The next token of each draft. A prompt is computed once; its last, partial page goes to each."""
        rows, slots, last, end = [], [], [], 0
        for group in groups:
            prompt = len(group[0].request.prompt)
            prompt_rows, end = np.arange(end, end + prompt), end + prompt
            for index, draft in enumerate(group):
                own, end = np.r_[prompt_rows, end : end + draft.launched], end + draft.launched
                positions = np.arange(prompt // PAGE * PAGE if index else 0, len(own))
                rows.append(own[positions])
                slots.append(_slots(draft, positions))
                draft.prefilled += draft.launched + prompt * (not index)
                last.append(own[-1])
        device, drafts = self._device.torch, [draft for group in groups for draft in group]
        packing = Packing.of(
            [(group[0].request.prompt, [one.tokens for one in group]) for group in groups], device
        )
        attend = self._cache.storing(
            upload(np.concatenate(rows), device),
            upload(np.concatenate(slots), device),
            self._model.within(packing, self._model.kernels.prefill),
        )
        return self._next_tokens(drafts, packing, attend, last)

    def extend(self, drafts: list[Draft]) -> Burst:
        """The first token of each draft, whose prompt is in the cache but for its end."""
        device, rests = self._device.torch, [draft.request.prompt[draft.cached :] for draft in drafts]
        packing = Packing.after([draft.cached for draft in drafts], rests, device)
        table = np.zeros((len(drafts), self._table.shape[1]), np.int32)
        for row, draft in enumerate(drafts):
            table[row, : len(draft.pages)] = draft.pages
            draft.prefilled += draft.length - draft.cached
        slots = np.concatenate([_slots(draft, np.arange(draft.cached, draft.length)) for draft in drafts])
        attend = self._cache.extending(upload(table, device), upload(slots, device), packing)
        return self._next_tokens(drafts, packing, attend, [span.seen_until - 1 for span in packing.spans])

    def _next_tokens(self, drafts: list[Draft], packing: Packing, attend: Attend, last: list[int]) -> Burst:
        device, hidden = self._device.torch, self._model.hidden(packing.tokens, packing.positions, attend)
        choice = choose(
            self._model.logits(hidden[upload(np.array(last), device)]),
            upload(np.array([draft.request.temperature for draft in drafts], np.float32), device),
            upload(np.array([draft.uniforms[draft.launched] for draft in drafts]), device),
        )
        return self._burst(drafts, [choice])

    def decode(self, drafts: list[Draft], count: int, unread: Burst | None) -> Burst:
        """The next `count` tokens of each draft. Their latest may still be on the device, in `unread`."""
        rows = len(drafts)
        rows, step = self._graph_for(rows) if self._model.triton else (rows, self._step_for(rows))
        choices = []
        for uniforms in self._load(drafts, rows, count, unread):
            self._uniforms[:rows] = uniforms
            choices.append(Choice(*(values[: len(drafts)].clone() for values in step())))
        return self._burst(drafts, choices)

    def _burst(self, drafts: list[Draft], choices: list[Choice]) -> Burst:
        for draft in drafts:
            draft.launched += len(choices)
        columns = [torch.stack(values, dim=1) for values in zip(*choices, strict=True)]
        return Burst(drafts, choices[-1].tokens, self._device.download(columns))

    def _graph_for(self, replies: int) -> tuple[int, Callable[[], Choice]]:
        """All are recorded at the first call. One that is slower than a larger one is dropped: without
        split-k, cuBLASLt has been seen to take ten times as long for 16 rows as for more."""
        if not self._graphs:
            fastest = math.inf
            for rows in reversed(self._sizes):
                self._positions.zero_()  # with the table still empty, trial runs write to the idle page
                step = self._device.record(self._step_for(rows))
                if (seconds := self._device.seconds(step)) < 1.05 * fastest:
                    self._graphs[rows], fastest = step, min(fastest, seconds)
        rows = min(rows for rows in self._graphs if rows >= replies)
        return rows, self._graphs[rows]

    def _step_for(self, rows: int) -> Callable[[], Choice]:
        tokens, positions, table = self._tokens[:rows], self._positions[:rows], self._table[:rows]

        def step() -> Choice:
            hidden = self._model.hidden(tokens, positions, self._cache.decoding(table, positions))
            choice = choose(self._model.logits(hidden), self._temperatures[:rows], self._uniforms[:rows])
            tokens.copy_(choice.tokens)
            positions.add_(1)
            return choice

        return step

    def _load(self, drafts: list[Draft], rows: int, count: int, unread: Burst | None) -> Tensor:
        """Fill the step's inputs, and return the uniforms for all `count` steps."""
        places = {draft: rows + index for index, draft in enumerate(unread.drafts)} if unread else {}
        tokens, sources, positions = numbers = np.zeros((3, rows), np.int64)
        table = np.zeros((rows, self._table.shape[1]), np.int32)
        floats = np.zeros((1 + count, rows), np.float32)
        for row, draft in enumerate(drafts):
            tokens[row] = 0 if draft in places else draft.tokens[-1]
            sources[row], positions[row] = places.get(draft, row), draft.length - 1
            table[row, : len(draft.pages)] = draft.pages
            floats[0, row], floats[1:, row] = (
                draft.request.temperature,
                draft.uniforms[draft.launched :][:count],
            )
        device = self._device.torch
        known, order, self._positions[:rows] = upload(numbers, device)
        self._tokens[:rows] = (torch.cat([known, unread.last_tokens]) if unread else known)[order]
        self._table[:rows], uploaded = upload(table, device), upload(floats, device)
        self._temperatures[:rows] = uploaded[0]
        return uploaded[1:]
