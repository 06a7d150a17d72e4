"""Fetches the teachers' hidden states for each micro-batch, from this device or directly from theirs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

from rlctl.engine.common.trajectory import Trajectory
from rlctl.engine.losses.divergences import Comparison
from rlctl.engine.models.teacher_outputs import LmHead, TeacherOutputs


class TeacherClient(Protocol):
    """Begins calls to one worker that holds a teacher. Each returns a function that waits for the result."""

    def begin_hidden_states(
        self, trajectories: list[Trajectory], name: str
    ) -> Callable[[], torch.Tensor]: ...

    def begin_lm_head(self, name: str) -> Callable[[], LmHead]: ...


class Teachers:
    def __init__(
        self, clients: Mapping[str, Sequence[TeacherClient]], device: torch.device, real_tokens: int
    ) -> None:
        """`clients` reach the workers that hold each teacher, which are called in round-robin order."""
        self._clients = {name: itertools.cycle(workers) for name, workers in clients.items()}
        self._device, self._real_tokens = device, real_tokens
        self._heads: dict[str, LmHead] = {}

    def outputs(
        self, micro_batches: list[list[Trajectory]], comparison: Comparison
    ) -> Iterator[TeacherOutputs]:
        """Yield the outputs for each micro-batch. A teacher on another device works one micro-batch ahead."""
        requests = map(self._request_states, [*micro_batches, []])
        prefetched = next(requests)
        for micro_batch in micro_batches:
            current, prefetched = prefetched, next(requests)
            states = {
                name: iter(wait().to(self._device).split(counts)) for name, (wait, counts) in current.items()
            }
            runs = [
                (self._head(name), torch.cat([next(states[name]) for _ in members]))
                for name, members in itertools.groupby(micro_batch, key=lambda trajectory: trajectory.teacher)
            ]
            yield TeacherOutputs(runs, comparison, self._real_tokens)

    def free_lm_heads(self) -> None:
        """Free the teachers' lm_heads. They are fetched again when needed."""
        self._heads.clear()

    def _request_states(
        self, micro_batch: list[Trajectory]
    ) -> dict[str, tuple[Callable[[], torch.Tensor], list[int]]]:
        """Return for each teacher a function that waits for its states, and their rows per trajectory."""
        pending = {}
        for name, clients in self._clients.items():
            if members := [trajectory for trajectory in micro_batch if trajectory.teacher == name]:
                counts = [trajectory.sampled_count for trajectory in members]
                pending[name] = next(clients).begin_hidden_states(members, name), counts
        return pending

    def _head(self, name: str) -> LmHead:
        if name not in self._heads:
            self._heads[name] = next(self._clients[name]).begin_lm_head(name)().to(self._device)
        return self._heads[name]
