"""Launches prefills and decode steps without waiting for the device. On a GPU, decoding uses CUDA graphs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlctl.engine.devices import Device, upload
from rlctl.engine.inference.native.backends import DecodeBackend, ExtendBackend, PrefillBackend, Writes
from rlctl.engine.inference.native.cache_writes import PackedSequence, cache_writes
from rlctl.engine.inference.native.kv_cache import PagedKVCache
from rlctl.engine.inference.native.sequence import Sequence
from rlctl.engine.kernels.attention import PAGE_SIZE
from rlctl.engine.kernels.packing import Packing, Span
from rlctl.engine.kernels.vocabulary import SampledTokens, sample
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layers.context import MixerBackend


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


def _rows(span: Span) -> NDArray[np.int64]:
    return np.arange(span.first_row, span.first_row + span.length)


class ModelRunner:
    def __init__(
        self,
        model: LanguageModel,
        cache: PagedKVCache,
        device: Device,
        batch_size: int,
        max_pages: int,
        stop_tokens: list[int],
    ) -> None:
        self._model, self._cache, self._device = model, cache, device
        self._graphs: dict[int, Callable[[], SampledTokens]] = {}
        self._graph_sizes = sorted({_graph_size(size) for size in range(1, batch_size + 1)})
        rows = self._graph_sizes[-1]
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=device.torch)
        self._positions = torch.zeros_like(self._tokens)
        self._page_tables = [
            self._tokens.new_zeros(rows, kind.entries(max_pages * PAGE_SIZE), dtype=torch.int32)
            for kind in cache.pools
        ]
        self._temperatures = self._tokens.new_ones(rows, dtype=torch.float32)
        self._uniforms = torch.zeros_like(self._temperatures)
        self._is_stop: Tensor | None = None
        if any(kind.is_state for kind in cache.pools):
            self._is_stop = upload(np.isin(np.arange(model.shape.vocabulary), stop_tokens), device.torch)

    def prefill(self, groups: list[list[Sequence]]) -> PendingTokens:
        """Sample the next token of each sequence, computing each group's prompt once."""
        packing = Packing.from_groups(
            [(group[0].request.prompt, [seq.tokens for seq in group]) for group in groups], self._device.torch
        )
        spans = iter(enumerate(packing.spans))
        packed = []
        for group in groups:
            prompt_index, prompt = next(spans)
            group[0].prefilled += prompt.length
            for seq in group:
                index, span = next(spans) if seq.tokens else (prompt_index, prompt)
                rows = np.r_[_rows(prompt), _rows(span)] if seq.tokens else _rows(prompt)
                packed.append(PackedSequence(seq, 0, rows, index))
                seq.prefilled += seq.launched
        return self._next_tokens(packed, packing, PrefillBackend(self._cache, self._writes(packed), packing))

    def extend(self, seqs: list[Sequence]) -> PendingTokens:
        """Sample the first token of sequences whose prompts are in the KV cache but for their ends."""
        suffixes = [seq.request.prompt[seq.cached :] for seq in seqs]
        packing = Packing.from_cached([seq.cached for seq in seqs], suffixes, self._device.torch)
        packed = []
        for index, (seq, span) in enumerate(zip(seqs, packing.spans, strict=True)):
            packed.append(PackedSequence(seq, seq.cached, _rows(span), index))
            seq.prefilled += span.length
        page_tables = self._upload_page_tables(seqs, len(seqs))
        backend = ExtendBackend(self._cache, self._writes(packed), packing, page_tables)
        return self._next_tokens(packed, packing, backend)

    def _writes(self, packed: list[PackedSequence]) -> list[Writes]:
        arrays = (cache_writes(packed, pool, kind) for pool, kind in enumerate(self._cache.pools))
        return [Writes(*(upload(array, self._device.torch) for array in pair)) for pair in arrays]

    def _upload_page_tables(self, seqs: list[Sequence], rows: int) -> list[Tensor]:
        tables = [np.zeros((rows, table.shape[1]), np.int32) for table in self._page_tables]
        for row, seq in enumerate(seqs):
            for table, pages in zip(tables, seq.pages, strict=True):
                table[row, : len(pages)] = pages
        return [upload(table, self._device.torch) for table in tables]

    def _next_tokens(
        self, packed: list[PackedSequence], packing: Packing, backend: MixerBackend
    ) -> PendingTokens:
        device, seqs = self._device.torch, [item.seq for item in packed]
        hidden = self._model.forward_native(packing.tokens, packing.positions, backend).hidden
        sampled = sample(
            self._model.logits(hidden[upload(np.array([item.rows[-1] for item in packed]), device)]),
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
        """Return a decode step, which leaves its tokens as the inputs of the next step.

        A row can be decoded past its stop token before the host reads that token. An episode's next turn can
        overwrite the extra keys, but not undo a recurrent state. So in a model with a state, such a row
        keeps its stop token as its input, and the state stays as it is.
        """
        tokens, positions = self._tokens[:rows], self._positions[:rows]
        page_tables = [table[:rows] for table in self._page_tables]

        def step() -> SampledTokens:
            ended = None if self._is_stop is None else self._is_stop[tokens]
            backend = DecodeBackend(self._cache, page_tables, positions, ended)
            hidden = self._model.forward_native(tokens, positions, backend).hidden
            sampled = sample(self._model.logits(hidden), self._temperatures[:rows], self._uniforms[:rows])
            if ended is not None:
                sampled = sampled._replace(tokens=torch.where(ended, tokens, sampled.tokens))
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
        floats = np.zeros((1 + count, rows), np.float32)
        for row, seq in enumerate(seqs):
            tokens[row] = 0 if seq in unread_rows else seq.tokens[-1]
            sources[row] = unread_rows.get(seq, row)
            positions[row] = seq.length - 1
            floats[0, row] = seq.request.temperature
            floats[1:, row] = seq.uniforms[seq.launched :][:count]
        device = self._device.torch
        known, order, self._positions[:rows] = upload(integers, device)
        self._tokens[:rows] = (torch.cat([known, unread.last_tokens]) if unread else known)[order]
        for table, pages in zip(self._page_tables, self._upload_page_tables(seqs, rows), strict=True):
            table[:rows] = pages
        uploaded = upload(floats, device)
        self._temperatures[:rows] = uploaded[0]
        return uploaded[1:]
