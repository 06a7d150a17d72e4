"""Launches prefills and decode steps without waiting for the device. On a GPU, decoding uses CUDA graphs."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rlctl.engine.devices import Device, upload
from rlctl.engine.inference.native.backends import ExtendBackend, PrefillBackend, Writes
from rlctl.engine.inference.native.cache_writes import PackedSequence, cache_writes
from rlctl.engine.inference.native.decode_graphs import DecodeGraphs, StepKind, graph_rows
from rlctl.engine.inference.native.decode_layouts import DecodeLayouts, page_tables
from rlctl.engine.inference.native.decode_rows import DecodeRows
from rlctl.engine.inference.native.kv_cache import PagedKVCache
from rlctl.engine.inference.native.sequence import Launch, Sequence
from rlctl.engine.inference.native.speculation.drafter import MAX_STEP_TOKENS, Drafter, Prefill, VerifiedStep
from rlctl.engine.kernels.attention import PAGE_SIZE
from rlctl.engine.kernels.packing import Packing, Span
from rlctl.engine.kernels.vocabulary import RowSampling, SampledTokens, sample
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layers.context import MixerBackend
from rlctl.engine.parallel.replica import Replica


class PendingTokens(NamedTuple):
    """Tokens whose kernels have been launched, and which the host has not read yet."""

    seqs: list[Sequence]
    most_tokens: int
    """The most tokens that a sequence can have got."""
    fetch: Callable[[], list[Tensor]]
    """Waits for four tensors with a row for each sequence. The first counts its new tokens, its drafts and
    its accepted drafts. The others begin with the new tokens, their log-probabilities and their entropies."""


def _rows(span: Span) -> NDArray[np.int64]:
    return np.arange(span.first_row, span.first_row + span.length)


class ModelRunner:
    def __init__(
        self,
        model: LanguageModel,
        drafter: Drafter,
        cache: PagedKVCache,
        device: Device,
        batch_size: int,
        longest: int,
        stop_tokens: list[int],
        replica: Replica,
    ) -> None:
        self._model, self._drafter, self._cache, self._device = model, drafter, cache, device
        self._batch_size, self._replica = batch_size, replica
        rows, largest = graph_rows(batch_size, 1), self._largest_launch(drafter.most_drafts)
        is_stop = upload(np.isin(np.arange(model.shape.vocabulary), stop_tokens), device.torch)
        most_tokens = max(largest.most_tokens, min(PAGE_SIZE, device.decode_steps * largest.width))
        self._rows = DecodeRows(device, rows, most_tokens, drafter.most_drafts, is_stop)
        self._layouts = DecodeLayouts(cache, device.torch, rows, longest)
        self._graphs = DecodeGraphs(device, replica)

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
        tables = [upload(table, self._device.torch) for table in page_tables(seqs)]
        backend = ExtendBackend(self._cache, self._writes(packed), packing, tables)
        return self._next_tokens(packed, packing, backend)

    def _writes(self, packed: list[PackedSequence]) -> list[Writes]:
        arrays = (cache_writes(packed, pool, kind) for pool, kind in enumerate(self._cache.pools))
        return [Writes(*(upload(array, self._device.torch) for array in pair)) for pair in arrays]

    def _next_tokens(
        self, packed: list[PackedSequence], packing: Packing, backend: MixerBackend
    ) -> PendingTokens:
        device, seqs = self._device.torch, [item.seq for item in packed]
        out = self._model.forward_native(
            packing.tokens, packing.positions, backend, self._drafter.read_layers
        )
        sampled = self._sample(
            out.hidden[upload(np.array([item.rows[-1] for item in packed]), device)],
            RowSampling.of([seq.request.sampling for seq in seqs], device),
            upload(np.array([seq.uniforms[seq.launched] for seq in seqs]), device),
        )
        self._drafter.after_prefill(Prefill(packed, packing, backend, out.layer_inputs, sampled.tokens))
        self._rows.start(seqs, sampled.tokens)
        columns = [values[:, None] for values in sampled]
        return self._download(seqs, 1, [F.pad(torch.ones_like(columns[0]), (0, 2)), *columns])

    def _sample(self, hidden: Tensor, sampling: RowSampling, uniforms: Tensor) -> SampledTokens:
        """A pipeline's earlier stages get the last stage's tokens, and have no use for log-probabilities."""
        if self._replica.reports:
            sampled = sample(self._model.logits(hidden), sampling, uniforms)
        else:
            zeros = torch.zeros_like(uniforms)
            sampled = SampledTokens(zeros.long(), zeros, zeros)
        self._replica.share(sampled.tokens)
        return sampled

    def _largest_launch(self, drafts: int) -> Launch:
        """A launch adds at most a page to a sequence, unless a single step does."""
        return Launch(max(1, min(self._device.decode_steps, PAGE_SIZE // (1 + drafts))), 1 + drafts)

    def plan_decode(self, seqs: Collection[Sequence]) -> Launch:
        """Return the largest launch for a batch. A batch that is too large for its drafts gets fewer."""
        drafts = int(self._replica.largest(self._drafter.drafts_for(seqs))[0])
        while drafts and len(seqs) * (1 + drafts) > MAX_STEP_TOKENS:
            drafts //= 2
        return self._largest_launch(drafts)

    def decode(self, seqs: list[Sequence], launch: Launch) -> PendingTokens:
        """Run decode steps. The sequences' latest tokens may still be on the device."""
        kind = StepKind(launch.width, any(seq.request.sampling.truncates for seq in seqs))
        rows, step = self._step_for(len(seqs), kind)
        self._rows.load(seqs)
        self._layouts.load(seqs, rows, launch)
        for _ in range(launch.steps):
            step()
        self._layouts.release()
        self._drafter.after_launch(self._rows, len(seqs), launch.most_tokens)
        return self._download(seqs, launch.most_tokens, self._rows.unload(seqs, launch.most_tokens))

    def _download(self, seqs: list[Sequence], most_tokens: int, results: list[Tensor]) -> PendingTokens:
        for seq in seqs:
            seq.launched += most_tokens
        return PendingTokens(seqs, most_tokens, self._device.download(results))

    def _step_for(self, batch_size: int, kind: StepKind) -> tuple[int, Callable[[], None]]:
        """Return a function that runs a decode step, and its rows, which may include padding."""
        if not (self._model.triton and self._replica.captures_graphs):
            return batch_size, partial(self._decode_step, batch_size, kind)
        if not self._graphs.has(kind):
            self._rows.clear()
            self._layouts.clear()
            largest = self._batch_size
            if kind.width > 1:
                largest = min(largest, MAX_STEP_TOKENS // kind.width)
            self._graphs.capture(self._decode_step, kind, largest)
        return self._graphs.smallest(batch_size, kind)

    def _decode_step(self, rows: int, kind: StepKind) -> None:
        """Sample a token after each row's last token, and after each of its drafts."""
        inputs = self._rows.inputs(rows, kind.width)
        out = self._model.forward_native(
            inputs.tokens.clamp(min=0).flatten(),
            inputs.positions.flatten(),
            self._layouts.backend(inputs.positions),
            self._drafter.read_layers,
        )
        sampling = self._rows.sampling(rows, kind.width, truncates=kind.truncates)
        sampled = self._sample(out.hidden, sampling, inputs.uniforms.flatten())
        kept = self._rows.advance(inputs, sampled)
        self._drafter.after_step(
            VerifiedStep(
                self._rows, self._layouts, inputs, out.layer_inputs, sampled.tokens, kept, kind.truncates
            )
        )
        if kind.width > 1:  # the ranks' n-gram tables can differ, since their writes have no order
            self._replica.share(self._rows.tokens[:rows])
