"""Launches prefills and decode steps without waiting for the device. On a GPU, decoding uses CUDA graphs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlctl.engine.devices import Device, upload
from rlctl.engine.inference.native.kv_cache import PagedKVCache
from rlctl.engine.inference.native.scheduler import Sequence
from rlctl.engine.kernels.attention import PAGE_SIZE
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.vocabulary import SampledTokens, sample
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layer import Attend


class PendingTokens(NamedTuple):
    """Tokens whose kernels have been launched, and which the host has not read yet."""

    seqs: list[Sequence]
    last_tokens: Tensor
    fetch: Callable[[], list[Tensor]]
    """Waits for the tokens, log-probabilities and entropies, each [sequences, steps]."""


def _graph_size(batch_size: int) -> int:
    """Round up to a CUDA graph's rows: 16, 32, 48, 64, 96, 128 and so on. A padding row reads one page."""
    unit = max(16, 1 << max(0, batch_size.bit_length() - 2))
    return -(-batch_size // unit) * unit


def _slots(seq: Sequence, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    slots: NDArray[np.int64] = np.array(seq.pages)[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    return slots


class ModelRunner:
    def __init__(
        self, model: LanguageModel, cache: PagedKVCache, device: Device, batch_size: int, max_pages: int
    ) -> None:
        self._model, self._cache, self._device = model, cache, device
        self._graphs: dict[int, Callable[[], SampledTokens]] = {}
        self._graph_sizes = sorted({_graph_size(size) for size in range(1, batch_size + 1)})
        rows = self._graph_sizes[-1]
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=device.torch)
        self._positions = torch.zeros_like(self._tokens)
        self._page_table = self._tokens.new_zeros(rows, max_pages, dtype=torch.int32)
        self._temperatures = self._tokens.new_ones(rows, dtype=torch.float32)
        self._uniforms = torch.zeros_like(self._temperatures)

    def prefill(self, groups: list[list[Sequence]]) -> PendingTokens:
        """Sample the next token of each sequence, computing each group's prompt once.

        The prompt's full pages are shared. Its last, partial page is written for each sequence.
        """
        rows, slots, last_rows = [], [], []
        end = 0
        for group in groups:
            prompt_len = len(group[0].request.prompt)
            prompt_rows = np.arange(end, end + prompt_len)
            end += prompt_len
            group[0].prefilled += prompt_len
            for index, seq in enumerate(group):
                seq_rows = np.r_[prompt_rows, end : end + seq.launched]
                end += seq.launched
                positions = np.arange(prompt_len // PAGE_SIZE * PAGE_SIZE if index else 0, len(seq_rows))
                rows.append(seq_rows[positions])
                slots.append(_slots(seq, positions))
                seq.prefilled += seq.launched
                last_rows.append(seq_rows[-1])
        device = self._device.torch
        seqs = [seq for group in groups for seq in group]
        packing = Packing.from_groups(
            [(group[0].request.prompt, [seq.tokens for seq in group]) for group in groups], device
        )
        attend = self._cache.store_then(
            upload(np.concatenate(rows), device),
            upload(np.concatenate(slots), device),
            self._model.packed_attention(packing, self._model.kernels.prefill),
        )
        return self._next_tokens(seqs, packing, attend, last_rows)

    def extend(self, seqs: list[Sequence]) -> PendingTokens:
        """Sample the first token of sequences whose prompts are in the KV cache but for their ends."""
        device = self._device.torch
        suffixes = [seq.request.prompt[seq.cached :] for seq in seqs]
        packing = Packing.from_cached([seq.cached for seq in seqs], suffixes, device)
        page_table = np.zeros((len(seqs), self._page_table.shape[1]), np.int32)
        for row, seq in enumerate(seqs):
            page_table[row, : len(seq.pages)] = seq.pages
            seq.prefilled += seq.length - seq.cached
        slots = np.concatenate([_slots(seq, np.arange(seq.cached, seq.length)) for seq in seqs])
        attend = self._cache.extend_attention(upload(page_table, device), upload(slots, device), packing)
        return self._next_tokens(seqs, packing, attend, [span.visible_end - 1 for span in packing.spans])

    def _next_tokens(
        self, seqs: list[Sequence], packing: Packing, attend: Attend, last_rows: list[int]
    ) -> PendingTokens:
        device = self._device.torch
        hidden = self._model.forward_native(packing.tokens, packing.positions, attend)
        sampled = sample(
            self._model.logits(hidden[upload(np.array(last_rows), device)]),
            upload(np.array([seq.request.temperature for seq in seqs], np.float32), device),
            upload(np.array([seq.uniforms[seq.launched] for seq in seqs]), device),
        )
        return self._download(seqs, [sampled])

    def decode(self, seqs: list[Sequence], count: int, unread: PendingTokens | None) -> PendingTokens:
        """Run `count` decode steps. A sequence's latest token may still be on the device, in `unread`."""
        if self._model.triton:
            rows, step = self._graph_for(len(seqs))
        else:
            rows, step = len(seqs), self._decode_step(len(seqs))
        steps = []
        for uniforms in self._load_inputs(seqs, rows, count, unread):
            self._uniforms[:rows] = uniforms
            steps.append(SampledTokens(*(values[: len(seqs)].clone() for values in step())))
        return self._download(seqs, steps)

    def _download(self, seqs: list[Sequence], steps: list[SampledTokens]) -> PendingTokens:
        for seq in seqs:
            seq.launched += len(steps)
        columns = [torch.stack(values, dim=1) for values in zip(*steps, strict=True)]
        return PendingTokens(seqs, steps[-1].tokens, self._device.download(columns))

    def _graph_for(self, batch_size: int) -> tuple[int, Callable[[], SampledTokens]]:
        """Return the smallest CUDA graph that fits a batch, and its rows. The first call captures them all.

        A graph that is slower than a larger one is dropped: without split-K, cuBLASLt has been seen to take
        ten times as long for 16 rows as for more.
        """
        if not self._graphs:
            fastest = math.inf
            for rows in reversed(self._graph_sizes):
                self._positions.zero_()  # with the table still empty, trial runs write to page 0
                step = self._device.capture_graph(self._decode_step(rows))
                seconds = self._device.best_seconds(step)
                if seconds < 1.05 * fastest:
                    self._graphs[rows] = step
                    fastest = min(fastest, seconds)
        rows = min(rows for rows in self._graphs if rows >= batch_size)
        return rows, self._graphs[rows]

    def _decode_step(self, rows: int) -> Callable[[], SampledTokens]:
        tokens, positions, page_table = self._tokens[:rows], self._positions[:rows], self._page_table[:rows]

        def step() -> SampledTokens:
            attend = self._cache.decode_attention(page_table, positions)
            hidden = self._model.forward_native(tokens, positions, attend)
            sampled = sample(self._model.logits(hidden), self._temperatures[:rows], self._uniforms[:rows])
            tokens.copy_(sampled.tokens)
            positions.add_(1)
            return sampled

        return step

    def _load_inputs(
        self, seqs: list[Sequence], rows: int, count: int, unread: PendingTokens | None
    ) -> Tensor:
        """Fill the decode step's input buffers, and return the uniforms for all `count` steps.

        A row's input token is gathered from the tokens that the host knows, followed by the unread ones.
        """
        unread_rows = {seq: rows + index for index, seq in enumerate(unread.seqs)} if unread else {}
        integers = np.zeros((3, rows), np.int64)
        tokens, sources, positions = integers
        page_table = np.zeros((rows, self._page_table.shape[1]), np.int32)
        floats = np.zeros((1 + count, rows), np.float32)
        for row, seq in enumerate(seqs):
            tokens[row] = 0 if seq in unread_rows else seq.tokens[-1]
            sources[row] = unread_rows.get(seq, row)
            positions[row] = seq.length - 1
            page_table[row, : len(seq.pages)] = seq.pages
            floats[0, row] = seq.request.temperature
            floats[1:, row] = seq.uniforms[seq.launched :][:count]
        device = self._device.torch
        known, order, self._positions[:rows] = upload(integers, device)
        self._tokens[:rows] = (torch.cat([known, unread.last_tokens]) if unread else known)[order]
        self._page_table[:rows], uploaded = upload(page_table, device), upload(floats, device)
        self._temperatures[:rows] = uploaded[0]
        return uploaded[1:]
