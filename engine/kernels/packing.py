"""Sequence packing with prefix sharing: many sequences in one row of tokens, and each group's prompt once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlctl.engine.devices import upload

Group = tuple[Sequence[int], Sequence[Sequence[int]]]
"""A prompt, and the continuation of each sequence that shares it."""


class Span(NamedTuple):
    """The rows of a prompt, or of a continuation, which also attends to its prompt.

    `triton_spans.find_span` reads these fields by position.
    """

    first_row: int
    length: int
    prompt_row: int
    """The first row of the prompt. If the prefix is in the KV cache, this is a row of the page table."""
    prefix_len: int
    """The position of the span's first token, which is 0 for a prompt."""
    visible_end: int
    """The end of the rows that attend to this span."""

    @property
    def is_shared(self) -> bool:
        """Whether this is a prompt that has continuations."""
        return self.visible_end > self.first_row + self.length


def _span_table(spans: Iterable[Span], device: torch.device) -> Tensor:
    return upload(
        np.array(sorted(spans, key=lambda span: span.first_row - span.visible_end), np.int32), device
    )


@dataclass(frozen=True, eq=False)
class Packing:
    tokens: Tensor
    positions: Tensor
    spans: list[Span]
    span_table: Tensor
    """The spans on the device. Those that most rows attend to come first, as they take a kernel longest."""

    @classmethod
    def from_groups(cls, groups: Sequence[Group], device: torch.device) -> "Packing":
        tokens: list[int] = []
        spans = []
        for prompt, continuations in groups:
            start = len(tokens)
            tokens.extend(prompt)
            spans.append(Span(start, len(prompt), start, 0, len(tokens) + sum(map(len, continuations))))
            for suffix in filter(None, continuations):
                spans.append(Span(len(tokens), len(suffix), start, len(prompt), len(tokens) + len(suffix)))
                tokens.extend(suffix)
        return cls._upload(tokens, spans, device)

    @classmethod
    def from_cached(
        cls, prefix_lens: Sequence[int], suffixes: Sequence[Sequence[int]], device: torch.device
    ) -> "Packing":
        """Pack the suffixes of sequences whose prefixes are in the KV cache."""
        tokens: list[int] = []
        spans = []
        for index, (prefix_len, suffix) in enumerate(zip(prefix_lens, suffixes, strict=True)):
            spans.append(Span(len(tokens), len(suffix), index, prefix_len, len(tokens) + len(suffix)))
            tokens.extend(suffix)
        return cls._upload(tokens, spans, device)

    @classmethod
    def _upload(cls, tokens: list[int], spans: list[Span], device: torch.device) -> "Packing":
        positions = [np.arange(span.prefix_len, span.prefix_len + span.length) for span in spans]
        return cls(
            upload(np.array(tokens, np.int64), device),
            upload(np.concatenate(positions), device),
            spans,
            _span_table(spans, device),
        )

    @cached_property
    def split_span_tables(self) -> tuple[Tensor, Tensor]:
        """`span_table` in two parts: the shared prompts, and the other spans."""
        shared = _span_table((span for span in self.spans if span.is_shared), self.tokens.device)
        return shared, _span_table((span for span in self.spans if not span.is_shared), self.tokens.device)

    @property
    def max_length(self) -> int:
        return max(span.length for span in self.spans)
