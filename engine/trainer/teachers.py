"""Getting teachers' hidden states for each micro-batch, from this device or straight from their own."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from rlctl.engine.common.trajectory import Trajectory
from rlctl.engine.losses.divergences import Comparison
from rlctl.engine.models.teacher_outputs import LmHead, TeacherOutputs

Line = Callable[..., Callable[[], Any]]
"""Begins a call of a method of a `Station`, and returns a function that waits for the result."""


class Teachers:
    def __init__(self, lines: Mapping[str, Sequence[Line]], device: torch.device, real_tokens: int) -> None:
        """`lines` go to the stations that hold each teacher, which take turns in that order."""
        self._lines = {name: itertools.cycle(own) for name, own in lines.items()}
        self._device, self._real_tokens = device, real_tokens
        self._heads: dict[str, LmHead] = {}

    def lessons(self, parts: list[list[Trajectory]], comparison: Comparison) -> Iterator[TeacherOutputs]:
        """A teacher on another device works on the next micro-batch while this one is trained."""
        asked = map(self._ask, [*parts, []])
        coming = next(asked)
        for part in parts:
            now, coming = coming, next(asked)
            states = {
                name: iter(wait().to(self._device).split(counts)) for name, (wait, counts) in now.items()
            }
            runs = [
                (self._head(name), torch.cat([next(states[name]) for _ in members]))
                for name, members in itertools.groupby(part, key=lambda one: one.teacher)
            ]
            yield TeacherOutputs(runs, comparison, self._real_tokens)

    def forget_heads(self) -> None:
        """Give back their memory. They are fetched again when needed."""
        self._heads.clear()

    def _ask(self, part: list[Trajectory]) -> dict[str, tuple[Callable[[], Any], list[int]]]:
        shares = {name: [one for one in part if one.teacher == name] for name in self._lines}
        return {
            name: (next(self._lines[name])("states", share, name), [one.sampled_count for one in share])
            for name, share in shares.items()
            if share
        }

    def _head(self, name: str) -> LmHead:
        if name not in self._heads:
            self._heads[name] = next(self._lines[name])("head", name)().to(self._device)
        return self._heads[name]
