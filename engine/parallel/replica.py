"""A worker's part in a replica: the ranks that hold one copy of a model that is sampled, or that teaches."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.models.language_model import LanguageModel


class Replica:
    """A whole model on one rank. `PipelineStage` and `ExpertShare` override what differs.

    All ranks of a replica get the same calls from the driver, in the same order.
    """

    is_split = False
    is_last = True
    """Whether this is the replica's last rank, which returns a teacher's scores."""
    reports = True
    """Whether this rank computes logits, and so has completions to return."""
    captures_graphs = True
    """Whether a CUDA graph can capture the model's forward pass."""

    def split(self, model: LanguageModel) -> LanguageModel:
        """Cut a model on the meta device down to this rank's part, in place."""
        return model

    def layers(self, count: int) -> range:
        """Return the layers whose KV cache this rank has, of `count` layers."""
        return range(count)

    def runs(self, key: Key) -> bool:
        """Return whether this rank schedules a request that the replica was sent."""
        return True

    def to_score(self, trajectories: Sequence[Trajectory]) -> Sequence[Trajectory]:
        """Return the trajectories that this rank runs through the model. The last rank's argument counts.

        Several train workers call a teacher at once, so its ranks can get those calls in different orders.
        """
        return trajectories

    def forward_passes(self) -> AbstractContextManager[None]:
        """Return the context of a call's forward passes, which all ranks must enter."""
        return contextlib.nullcontext()

    def largest(self, *values: float) -> Sequence[float]:
        """Return the maximum of each value over the ranks that schedule the same requests.

        Every decision that depends on time or on free memory must pass through here.
        """
        return values

    def share(self, tensor: Tensor) -> None:
        """Overwrite a tensor with that of the rank that samples this rank's requests."""


ONE_RANK = Replica()
