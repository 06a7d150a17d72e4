"""Fetches the teachers' hidden states for each micro-batch, from this device or directly from theirs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from rlctl.engine.common.trajectory import Trajectory
from rlctl.engine.losses.divergences import Comparison
from rlctl.engine.models.teacher_outputs import LmHead, TeacherOutputs
from rlctl.engine.parallel.collectives import broadcast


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
        self,
        micro_batches: list[list[Trajectory]],
        comparison: Comparison,
        context_group: dist.ProcessGroup | None,
    ) -> Iterator[TeacherOutputs]:
        """Yield the outputs for each micro-batch. A teacher on another device works one request ahead.

        The ranks of `context_group` have the same micro-batches. Each rank fetches the states of a different
        micro-batch, and passes them on in its turn.
        """
        rank, ranks = (context_group.rank(), context_group.size()) if context_group else (0, 1)
        requests = map(
            self._request_states, itertools.chain(micro_batches[rank::ranks], itertools.repeat([]))
        )
        prefetched = next(requests)
        for index, micro_batch in enumerate(micro_batches):
            turn = index % ranks
            if turn == 0:
                current, prefetched = prefetched, next(requests)
                fetched = {name: wait().to(self._device) for name, wait in current.items()}
            states = {}
            for name, members in self._by_teacher(micro_batch).items():
                own = fetched.pop(name) if turn == rank else None
                rows = broadcast(own, turn, context_group, self._device) if context_group else own
                assert rows is not None
                states[name] = iter(rows.split([trajectory.sampled_count for trajectory in members]))
            runs = [
                (self._head(name), torch.cat([next(states[name]) for _ in members]))
                for name, members in itertools.groupby(micro_batch, key=lambda trajectory: trajectory.teacher)
            ]
            yield TeacherOutputs(runs, comparison, self._real_tokens)

    def free_lm_heads(self) -> None:
        """Free the teachers' lm_heads. They are fetched again when needed."""
        self._heads.clear()

    def _by_teacher(self, micro_batch: list[Trajectory]) -> dict[str, list[Trajectory]]:
        return {
            name: members
            for name in self._clients
            if (members := [trajectory for trajectory in micro_batch if trajectory.teacher == name])
        }

    def _request_states(self, micro_batch: list[Trajectory]) -> dict[str, Callable[[], torch.Tensor]]:
        """Return for each teacher a function that waits for its states."""
        return {
            name: next(self._clients[name]).begin_hidden_states(members, name)
            for name, members in self._by_teacher(micro_batch).items()
        }

    def _head(self, name: str) -> LmHead:
        if name not in self._heads:
            self._heads[name] = next(self._clients[name]).begin_lm_head(name)().to(self._device)
        return self._heads[name]
