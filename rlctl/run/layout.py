"""Describes how a run's models are spread over its devices, as `rlctl check` shows it."""

from typing import Literal

import msgspec

_SHARDINGS = {
    "full": "full sharding",
    "hybrid": "hybrid sharding",
    "auto": "hybrid sharding if the model fits a node, and otherwise full",
}


class ReplicaLayout(msgspec.Struct, frozen=True):
    """How one copy of a model that samples or teaches is split."""

    tensor_parallel: int
    pipeline_parallel: int
    expert_parallel: int


class Layout(msgspec.Struct, frozen=True):
    ranks: int
    """The number of ranks that train."""
    sharding: Literal["auto", "full", "hybrid"]
    """This is `auto` only if the memory of the nodes is not known before the run starts."""
    context_parallel: int
    expert_parallel: int
    replicas: dict[str, ReplicaLayout]
    """The rollout's and each teacher's, by their place in the recipe."""

    def __str__(self) -> str:
        """Name what is split, which for a run on one device is nothing."""
        parts = {name: _sizes(replica) for name, replica in self.replicas.items()}
        if self.ranks > 1:
            parts = {"train": [f"{self.ranks} ranks", _SHARDINGS[self.sharding], *_sizes(self)]} | parts
        return "\n".join(f"{name}: {', '.join(words)}" for name, words in parts.items() if words)


def _sizes(layout: Layout | ReplicaLayout) -> list[str]:
    fields = msgspec.structs.asdict(layout)
    return [f"{name} = {size}" for name, size in fields.items() if name.endswith("_parallel") and size > 1]
