"""Splits trajectories into micro-batches by a token budget, and packs or pads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlctl.engine.common.trajectory import Floats, Trajectory
from rlctl.engine.devices import upload
from rlctl.engine.kernels.packing import Group, Packing
from rlctl.engine.models.layers.context import MixerBackend

Rows = list[NDArray[np.int64]]
"""For each trajectory, the rows whose hidden states predict its completion."""


@dataclass(frozen=True)
class Padded:
    tokens: Tensor
    mask: Tensor


@dataclass(frozen=True)
class PackedSlice:
    """The rows of a packed batch that one rank runs, under context parallelism."""

    packing: Packing
    rank: int
    ranks: int
    wrap_backend: Callable[[MixerBackend], MixerBackend]
    """Turns a backend for all rows into a backend for these rows."""

    @property
    def rows(self) -> slice:
        length = len(self.packing.tokens) // self.ranks
        return slice(self.rank * length, (self.rank + 1) * length)


@dataclass(frozen=True)
class MicroBatch:
    """Each tensor outside `inputs` has one entry for each sampled token, in the order of the trajectories."""

    inputs: Packing | PackedSlice | Padded
    predicting_rows: Tensor
    targets: Tensor
    arrays: dict[str, Tensor]
    """The trajectories' arrays, and `sequence`, the index of each token's trajectory."""
    sequences: int


def split_by_tokens(
    trajectories: Sequence[Trajectory], budget: int, *, packed: bool, min_completion_tokens: int = 0
) -> list[list[Trajectory]]:
    """Split trajectories, in order, into micro-batches of at most `budget` tokens.

    Tied trajectories stay together. If they exceed the budget, they get a micro-batch to themselves. In a
    packed batch, a completion counts as at least `min_completion_tokens`.
    """
    batches: list[list[Trajectory]] = []
    used = longest = 0
    starts = [index for index, trajectory in enumerate(trajectories) if not trajectory.tied]
    for start, end in pairwise([*starts, len(trajectories)]):
        unit = trajectories[start:end]
        current = batches[-1] if batches else []
        prompt = unit[0].prompt
        lengths = [len(member.prompt) + member.response_length - 1 for member in unit]
        longest = max(longest, *lengths)
        packed_length = sum(lengths) - sum(len(prompt) for member in unit[1:] if member.prompt == prompt)
        packed_length += sum(max(0, min_completion_tokens - member.response_length) for member in unit)
        if not packed:
            used = longest * (len(current) + len(unit))
        elif current and current[-1].prompt == prompt:
            used += packed_length - len(prompt)
        else:
            used += packed_length
        if current and used <= budget:
            current += unit
        else:
            batches.append(list(unit))
            used = packed_length
            longest = max(lengths)
    return batches


def collate(
    trajectories: Sequence[Trajectory], device: torch.device, *, packed: bool, row_multiple: int = 1
) -> MicroBatch:
    """A prompt that predicts nothing fills a packed batch up to a multiple of `row_multiple` rows."""
    inputs, rows = _pack(trajectories, device, row_multiple) if packed else _pad(trajectories, device)
    sampled = np.concatenate([trajectory.sampled for trajectory in trajectories])
    responses = np.concatenate([trajectory.response for trajectory in trajectories])
    arrays: dict[str, NDArray[np.float32 | np.int64]] = {
        name: np.concatenate([trajectory.arrays[name] for trajectory in trajectories])
        for name in trajectories[0].arrays
        if all(name in trajectory.arrays for trajectory in trajectories)
    }
    counts = [trajectory.sampled_count for trajectory in trajectories]
    arrays["sequence"] = np.repeat(np.arange(len(counts)), counts)
    return MicroBatch(
        inputs=inputs,
        predicting_rows=upload(np.concatenate(rows)[sampled], device),
        targets=upload(responses[sampled], device),
        arrays={name: upload(values, device) for name, values in arrays.items()},
        sequences=len(trajectories),
    )


def per_trajectory(values: list[Tensor], trajectories: Sequence[Trajectory]) -> list[Floats]:
    """Split the per-token values of some micro-batches into an array for each trajectory."""
    if not trajectories:
        return []
    ends = np.cumsum([trajectory.sampled_count for trajectory in trajectories])
    return np.split(torch.cat(values).cpu().numpy(), ends[:-1])


def _pack(trajectories: Sequence[Trajectory], device: torch.device, multiple: int) -> tuple[Packing, Rows]:
    groups: list[Group] = []
    rows: Rows = []
    end = 0
    for prompt, members in groupby(trajectories, key=lambda trajectory: trajectory.prompt):
        continuations = [member.response[:-1] for member in members]  # the last token predicts nothing
        groups.append((prompt, continuations))
        end += len(prompt)
        last_of_prompt = end - 1
        for continuation in continuations:
            rows.append(np.r_[last_of_prompt, end : end + len(continuation)])
            end += len(continuation)
    if end % multiple:
        groups.append(([0] * (-end % multiple), []))
    return Packing.from_groups(groups, device), rows


def _pad(trajectories: Sequence[Trajectory], device: torch.device) -> tuple[Padded, Rows]:
    sequences = [trajectory.prompt + trajectory.response[:-1] for trajectory in trajectories]
    width = max(map(len, sequences))
    tokens = torch.tensor([sequence + [0] * (width - len(sequence)) for sequence in sequences])
    mask = torch.arange(width) < torch.tensor([len(sequence) for sequence in sequences])[:, None]
    rows = [
        index * width + np.arange(len(trajectory.prompt) - 1, len(sequence))
        for index, (trajectory, sequence) in enumerate(zip(trajectories, sequences, strict=True))
    ]
    return Padded(tokens.to(device), mask.long().to(device)), rows
