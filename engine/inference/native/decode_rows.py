"""The sequences of a decode launch, in buffers on the device that a CUDA graph can read and advance.

A launch runs several steps without the host, so the device decides how far each row gets: a row accepts
drafts while they equal its sampled tokens, and ends at a stop token or at its length limit. Each step writes
its results at the row's cursor, and the next step overwrites those that were rejected.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.devices import Device, upload
from rlctl.engine.inference.native.sequence import Sequence
from rlctl.engine.kernels.vocabulary import RowSampling, SampledTokens

CONTEXT = 8
"""How many of a sequence's latest tokens a row has when a launch starts."""
NO_TOKEN = -1


class StepInputs(NamedTuple):
    """Each row's last token, followed by its drafts. All tensors are [rows, tokens]."""

    columns: Tensor
    positions: Tensor
    """A token at or past the end of its sequence has position -1."""
    tokens: Tensor
    uniforms: Tensor


class DecodeRows:
    def __init__(
        self, device: Device, rows: int, most_tokens: int, most_drafts: int, is_stop: Tensor
    ) -> None:
        """A launch adds at most `most_tokens` to a row. `is_stop` has an entry for each token id."""
        self._device, self._is_stop, self._most_drafts = device, is_stop, most_drafts
        self._range = torch.arange(CONTEXT + most_tokens + most_drafts + 1, device=device.torch)
        self.tokens = self._range.new_zeros(rows, len(self._range))
        """Each row's context, then the tokens of this launch, then its drafts."""
        self._uniforms, self._logprobs, self._entropy = self.tokens.new_zeros(
            3, rows, len(self._range) - CONTEXT, dtype=torch.float32
        )
        self._counts = self.tokens.new_zeros(3, rows)
        self.cursors, self._drafted, self._accepted = self._counts
        self._starts, self._ends, self.group_hashes = self.tokens.new_zeros(3, rows)
        """A row's input token has position `start + cursor`. The row has ended once that reaches `end`."""
        self._settings = RowSampling.of([Sampling()] * rows, device.torch).settings
        self._saved: WeakKeyDictionary[Sequence, tuple[Tensor, int]] = WeakKeyDictionary()
        """Where a launch left each sequence: a row with its position, its end, its context and its drafts."""

    def start(self, seqs: list[Sequence], first_tokens: Tensor) -> None:
        """Take over sequences from a prefill, whose tokens the host has not read yet."""
        states = np.full((len(seqs), 2 + CONTEXT + self._most_drafts), NO_TOKEN)
        for state, seq in zip(states, seqs, strict=True):
            known = (seq.request.prompt[-CONTEXT:] + seq.tokens[-CONTEXT:])[1 - CONTEXT :]
            state[:2] = seq.length, seq.max_length - 1
            state[1 + CONTEXT - len(known) : 1 + CONTEXT] = known
        saved = upload(states, self._device.torch)
        saved[:, 1].masked_fill_(self._is_stop[first_tokens], 0)
        saved[:, 1 + CONTEXT] = first_tokens
        self._save(seqs, saved)

    def _save(self, seqs: list[Sequence], states: Tensor) -> None:
        self._saved.update((seq, (states, row)) for row, seq in enumerate(seqs))

    def _saved_states(self, seqs: list[Sequence]) -> Tensor:
        places = [self._saved[seq] for seq in seqs]
        sources = {id(states): states for states, _ in places}
        first_rows = dict(zip(sources, np.cumsum([0, *map(len, sources.values())]), strict=False))
        order = np.array([first_rows[id(states)] + row for states, row in places])
        return torch.cat(list(sources.values()))[upload(order, self._device.torch)]

    def clear(self) -> None:
        """Make every row padding, which a step leaves as it is."""
        self._ends.zero_()
        self._counts.zero_()
        self.tokens.fill_(NO_TOKEN)

    def load(self, seqs: list[Sequence]) -> None:
        """Continue sequences where their last launches left them. The other rows are padding."""
        self.clear()
        states, count, columns = self._saved_states(seqs), len(seqs), self._uniforms.shape[1]
        self._starts[:count], self._ends[:count] = states[:, 0], states[:, 1]
        self.tokens[:count, : CONTEXT + self._most_drafts] = states[:, 2:]

        # The host does not know how far an unread launch got, so it sends the uniforms for every case.
        fields = len(Sampling._fields)
        floats = np.zeros((count, fields + 2 * columns), np.float32)
        for row, seq in zip(floats, seqs, strict=True):
            uniforms = seq.uniforms[len(seq.tokens) :][: 2 * columns]
            row[:fields], row[fields : fields + len(uniforms)] = seq.request.sampling, uniforms
        integers = np.array([(seq.last_read_position, seq.group_hash) for seq in seqs])
        read_positions, self.group_hashes[:count] = upload(integers, self._device.torch).T
        uploaded, unread = upload(floats, self._device.torch), states[:, 0] - read_positions
        self._settings[:count] = uploaded[:, :fields]
        self._uniforms[:count] = uploaded[:, fields:].gather(1, unread[:, None] + self._range[:columns])

    def unload(self, seqs: list[Sequence], most_tokens: int) -> list[Tensor]:
        """Save where a launch left its sequences, and return its results, as `PendingTokens.fetch` does."""
        count = len(seqs)
        positions = self._starts[:count] + self.cursors[:count]
        tokens = self.context(count, self._most_drafts)
        self._save(seqs, torch.cat([positions[:, None], self._ends[:count, None], tokens], 1))
        columns = self.tokens[:, CONTEXT:], self._logprobs, self._entropy
        results = self._counts.T, *(column[:, :most_tokens] for column in columns)
        return [result[:count].clone(memory_format=torch.contiguous_format) for result in results]

    def context(self, rows: int, drafts: int = 0) -> Tensor:
        """Return the latest tokens of the first rows, followed by so many of their drafts."""
        return self.tokens[:rows].gather(1, self.cursors[:rows, None] + self._range[: CONTEXT + drafts])

    def inputs(self, rows: int, width: int) -> StepInputs:
        columns = self.cursors[:rows, None] + self._range[:width]
        positions = columns + self._starts[:rows, None]
        return StepInputs(
            columns,
            positions.masked_fill_(positions >= self._ends[:rows, None], -1),
            self.tokens[:rows, CONTEXT - 1 :].gather(1, columns),
            self._uniforms[:rows].gather(1, columns),
        )

    def sampling(self, rows: int, width: int, *, truncates: bool) -> RowSampling:
        """Return the sampling settings of the first rows, once for each of a row's `width` inputs."""
        return RowSampling(self._settings[:rows, None].expand(-1, width, -1).flatten(0, 1), truncates)

    def advance(self, inputs: StepInputs, sampled: SampledTokens) -> Tensor:
        """Record what was sampled after each input, and return how many of those tokens each row keeps.

        A token is kept if every draft before it is the token that was sampled in that draft's place. The
        token then came from the same logits and the same uniform as without speculation.
        """
        rows, width = inputs.tokens.shape
        tokens, logprobs, entropy = (values.view(rows, width) for values in sampled)
        with self._device.unordered_scatter():
            self.tokens[:rows, CONTEXT:].scatter_(1, inputs.columns, tokens)
            self._logprobs[:rows].scatter_(1, inputs.columns, logprobs)
            self._entropy[:rows].scatter_(1, inputs.columns, entropy)
        is_kept, is_stop = inputs.positions >= 0, self._is_stop[tokens]
        if width > 1:
            drafts = inputs.tokens[:, 1:]
            self._drafted[:rows] += (is_kept[:, 1:] & (drafts != NO_TOKEN)).sum(1)
            is_rejected = (drafts != tokens[:, :-1]) | is_stop[:, :-1]
            is_kept &= F.pad(is_rejected.cumsum(1), (1, 0)) == 0
            self._accepted[:rows] += is_kept[:, 1:].sum(1)
        kept = is_kept.sum(1)
        self.cursors[:rows] += kept
        self._ends[:rows].masked_fill_((is_kept & is_stop).any(1), 0)
        return kept

    def set_drafts(self, drafts: Tensor) -> None:
        rows, count = drafts.shape
        with self._device.unordered_scatter():
            self.tokens[:rows, CONTEXT:].scatter_(1, self.cursors[:rows, None] + self._range[:count], drafts)
