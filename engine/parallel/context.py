"""Context parallelism: several ranks share each micro-batch, and each rank runs a slice of its rows.

A rank scores the sampled tokens that its rows predict. The scores, a few numbers for each token, are then
gathered, so that a loss sees whole sequences as it does on a single rank.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Trajectory
from rlctl.engine.kernels.moe.inputs import Routing
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.losses import load_balancing
from rlctl.engine.models.batches import MicroBatch, PackedSlice, collate
from rlctl.engine.models.language_model import LanguageModel, TokenScores
from rlctl.engine.models.teacher_outputs import TeacherOutputs
from rlctl.engine.parallel.collectives import all_reduce
from rlctl.engine.parallel.ulysses import UlyssesBackend


class WholeBatch:
    """A micro-batch that this rank runs alone. Every result covers all of its sampled tokens."""

    def __init__(self, batch: MicroBatch) -> None:
        self._batch, self.arrays = batch, batch.arrays

    def score(
        self, model: LanguageModel, sampling: Sampling, teacher: TeacherOutputs | None = None
    ) -> TokenScores:
        scores: TokenScores = model(self._batch, sampling, teacher)
        return scores

    def expert_load(self, routings: Sequence[Routing]) -> Tensor:
        return load_balancing.expert_load(routings, self._batch.predicting_rows)

    def imbalance(self, routings: Sequence[Routing]) -> Tensor:
        rows, sequence = self._batch.predicting_rows, self.arrays["sequence"]
        return load_balancing.imbalance(routings, rows, sequence, self._batch.sequences)


class SharedBatch(WholeBatch):
    """A micro-batch that a group of ranks runs together. All ranks must call each method together."""

    def __init__(self, batch: MicroBatch, group: dist.ProcessGroup) -> None:
        super().__init__(batch)
        assert isinstance(batch.inputs, Packing)
        self._group = group
        self._inputs = PackedSlice(
            batch.inputs, group.rank(), group.size(), partial(UlyssesBackend, group=group)
        )
        rows, held = batch.predicting_rows, self._inputs.rows
        self._own = ((rows >= held.start) & (rows < held.stop)).nonzero()[:, 0]
        """The sampled tokens that this rank's rows predict."""
        self._rows = rows[self._own] - held.start

    def score(
        self, model: LanguageModel, sampling: Sampling, teacher: TeacherOutputs | None = None
    ) -> TokenScores:
        tokens, rows = self._own, self._rows
        if not len(tokens):  # the slice is all prompt, and still needs a backward pass
            tokens = rows = tokens.new_zeros(1)
        own = replace(
            self._batch,
            inputs=self._inputs,
            predicting_rows=rows,
            targets=self._batch.targets[tokens],
            arrays={},
        )
        scores: TokenScores = model(own, sampling, teacher.select(tokens) if teacher else None)
        distillation = {name: self._gather(values) for name, values in scores.distillation.items()}
        return TokenScores(
            self._gather(scores.logprobs), self._gather(scores.entropy), distillation, scores.routings
        )

    def expert_load(self, routings: Sequence[Routing]) -> Tensor:
        return all_reduce(load_balancing.expert_load(routings, self._rows), self._group)

    def imbalance(self, routings: Sequence[Routing]) -> Tensor:
        sequence, total = self.arrays["sequence"][self._own], partial(all_reduce, group=self._group)
        return self._gather(
            load_balancing.imbalance(routings, self._rows, sequence, self._batch.sequences, total)
        )

    def _gather(self, values: Tensor) -> Tensor:
        """The other ranks add zeros to each token's value, which changes no bit."""
        zeros = values.new_zeros(len(self._batch.targets))
        return all_reduce(zeros.index_copy(0, self._own, values[: len(self._own)]), self._group)


def share_batch(
    trajectories: Sequence[Trajectory], device: torch.device, group: dist.ProcessGroup | None, *, packed: bool
) -> WholeBatch:
    """Collate a micro-batch, for this rank alone or for the context-parallel `group`."""
    if group is None:
        return WholeBatch(collate(trajectories, device, packed=packed))
    return SharedBatch(collate(trajectories, device, packed=packed, row_multiple=group.size()), group)
