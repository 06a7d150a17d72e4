"""Many sequences in one row of tokens, with each group's prompt there once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Group = tuple[Sequence[int], Sequence[Sequence[int]]]
"""A prompt, and what follows it in each of its sequences."""


@dataclass(frozen=True)
class Packing:
    """A span is a prompt, which sees itself, or a continuation, which sees its prompt and itself."""

    tokens: Tensor
    positions: Tensor
    key_rows: Tensor
    """For each span in turn, the rows that it sees."""
    query_lengths: list[int]
    key_lengths: list[int]
    query_starts: Tensor
    key_starts: Tensor

    @classmethod
    def of(cls, groups: Sequence[Group], device: torch.device) -> "Packing":
        tokens: list[int] = []
        positions, key_rows, query_lengths = [], [], []
        for prompt, continuations in groups:
            start = len(tokens)
            for span in filter(None, (prompt, *continuations)):
                before = min(len(tokens) - start, len(prompt))
                key_rows.append(np.r_[start : start + before, len(tokens) : len(tokens) + len(span)])
                positions.append(np.arange(before, before + len(span)))
                query_lengths.append(len(span))
                tokens.extend(span)
        key_lengths = [len(rows) for rows in key_rows]

        def starts(lengths: list[int]) -> Tensor:
            return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(device)

        return cls(
            tokens=torch.from_numpy(np.array(tokens, np.int64)).to(device),
            positions=torch.from_numpy(np.concatenate(positions)).to(device),
            key_rows=torch.from_numpy(np.concatenate(key_rows)).to(device),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            query_starts=starts(query_lengths),
            key_starts=starts(key_lengths),
        )
