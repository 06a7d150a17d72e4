"""The protocols that more than one kind of worker satisfies. Importing them loads neither torch nor numpy."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.workers.rpc import Rpc

if TYPE_CHECKING:
    from torch import Tensor

    from rlctl.engine.common.trajectory import Completion, Floats, Key, Request, Trajectory
    from rlctl.engine.inference.servers.top_tokens import TopTokensHead
    from rlctl.engine.inference.weight_buckets import Bucket
    from rlctl.engine.models.memory_estimate import MemorySettings
    from rlctl.engine.models.teacher_outputs import LmHead


class LoadReport(NamedTuple):
    lines: list[str]
    """Lines for the run's log."""
    exact: bool
    """Whether the sampler's log-probabilities will equal the trainer's, bit for bit."""


class Worker(Protocol):
    """What `InferenceWorker`, `TrainWorker` and `ServerWorker` all do."""

    parts: Sequence[object] = ()
    """Objects inside the worker whose methods the driver calls directly."""

    @Rpc(setup=True, stateless=True, starting=True)
    def load_models(self, settings: MemorySettings, start: Path | None = None) -> LoadReport:
        """Load the worker's models. The policy is the starting model, with any weights in `start`."""

    @Rpc(setup=True, stateless=True)
    def set_memory_settings(self, settings: MemorySettings) -> None:
        """Apply the batch sizes and budgets that a live edit has changed."""

    @Rpc("sampling")
    def sample(
        self,
        requests: dict[int, Request],
        cancelled: list[int],
        model: str = "policy",
        ended: Sequence[Key] = (),
        interrupt: bool = False,
    ) -> dict[int, Completion]:
        """Add and cancel requests by id, generate for a fraction of a second, and return the completions
        that finished. `ended` names the episodes whose KV cache is no longer needed.

        With `interrupt`, every completion ends where it is, and the worker is left idle.
        """

    @Rpc("scoring", stateless=True)
    def score(self, trajectories: Sequence[Trajectory], model: str, sampling: Sampling) -> list[Floats]:
        """Return a model's log-probabilities of each trajectory's sampled tokens."""

    @Rpc("copying weights", stateless=True)
    def fingerprint(self, model: str) -> str:
        """Identify all that a model's completions depend on. For the policy, all ranks must call together."""


class RolloutWorker(Worker, Protocol):
    """A worker of a pool, which gets the policy's weights by weight sync: native, or around a server."""

    @Rpc("weight sync")
    def load_bucket(self, bucket: Bucket) -> None:
        """Replace some of the policy's weights."""


class NativeWorker(Worker, Protocol):
    """A worker with its models in its own process. The ranks of the trainers' group are all of this kind."""

    @Rpc()
    def tune(self) -> MemorySettings:
        """Choose the batch sizes and budgets that fit this worker's device."""

    @Rpc("copying weights")
    def release_device(self) -> None:
        """Leave the device's memory to a colocated server, until the next call that needs the memory."""


class Teacher(Protocol):
    """What a train worker asks of a teacher, to compute the teacher's logits a chunk at a time."""

    @Rpc("scoring")
    def hidden_states(self, trajectories: Sequence[Trajectory], model: str) -> Tensor:
        """Return the input of the teacher's lm_head for each sampled token."""

    @Rpc("scoring")
    def lm_head(self, model: str) -> LmHead | TopTokensHead: ...
