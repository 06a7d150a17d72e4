"""Decoding a batch for some tokens with no word from the host: a CUDA graph per batch size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlctl.engine.devices import Device
from rlctl.engine.kernels.vocabulary import Choice, choose
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.samplers.cache import PagedCache
from rlctl.engine.trajectory import Floats, Request


@dataclass
class Running:
    """A reply that is being written."""

    id: int
    request: Request
    pages: list[int]
    uniforms: Floats
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)


class Decoder:
    def __init__(
        self, model: LanguageModel, cache: PagedCache, device: Device, batch_size: int, table_width: int
    ) -> None:
        self._model, self._cache, self._device = model, cache, device
        self._steps: dict[int, Callable[[], Choice]] = {}
        rows = self._rows_for(batch_size)
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=device.torch)
        self._positions = torch.zeros_like(self._tokens)
        self._table = self._tokens.new_zeros(rows, table_width, dtype=torch.int32)
        self._temperatures = self._tokens.new_ones(rows, dtype=torch.float32)
        self._uniforms = torch.zeros_like(self._temperatures)

    def _rows_for(self, replies: int) -> int:
        """With graphs: 16, 32, 48, 64, 96, 128, 192 and so on. An idle row reads a single key."""
        if not self._model.triton:
            return replies
        unit = max(16, 1 << max(0, replies.bit_length() - 2))
        return -(-replies // unit) * unit

    def decode(self, replies: Sequence[Running], count: int) -> Choice:
        """The next `count` tokens of each reply, as [replies, count]."""
        rows = self._rows_for(len(replies))
        if rows not in self._steps:
            self._table.zero_()  # the trial run must write to the idle page only
            self._positions.zero_()
            step = self._step_for(rows)
            self._steps[rows] = self._device.record(step) if self._model.triton else step
        uniforms = self._load(replies, rows, count)
        outputs = []
        for position in range(count):
            self._uniforms[:rows] = uniforms[position]
            outputs.append([values[: len(replies)].clone() for values in self._steps[rows]()])
        return Choice(*(torch.stack(values, dim=1) for values in zip(*outputs, strict=True)))

    def _step_for(self, rows: int) -> Callable[[], Choice]:
        tokens, positions, table = self._tokens[:rows], self._positions[:rows], self._table[:rows]

        def step() -> Choice:
            hidden = self._model.hidden(tokens, positions, self._cache.decoding(table, positions))
            choice = choose(self._model.logits(hidden), self._temperatures[:rows], self._uniforms[:rows])
            tokens.copy_(choice.tokens)
            positions.add_(1)
            return choice

        return step

    def _load(self, replies: Sequence[Running], rows: int, count: int) -> Tensor:
        """Fill the step's inputs, and return the uniforms for all `count` steps."""
        tokens, positions = np.zeros((2, rows), np.int64)
        table = np.zeros((rows, self._table.shape[1]), np.int32)
        temperatures, uniforms = np.ones(rows, np.float32), np.zeros((count, rows), np.float32)
        for row, reply in enumerate(replies):
            written = len(reply.tokens)
            tokens[row], positions[row] = reply.tokens[-1], len(reply.request.prompt) + written - 1
            table[row, : len(reply.pages)] = reply.pages
            temperatures[row], uniforms[:, row] = reply.request.temperature, reply.uniforms[written:][:count]
        self._tokens[:rows] = torch.from_numpy(tokens)
        self._positions[:rows] = torch.from_numpy(positions)
        self._table[:rows] = torch.from_numpy(table)
        self._temperatures[:rows] = torch.from_numpy(temperatures)
        return torch.from_numpy(uniforms).to(self._device.torch)
