"""Arranges the trainer's ranks in device meshes. The ranks that exchange activations are consecutive."""

from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rlctl.config.recipe import Recipe


@dataclass(frozen=True)
class TrainerMeshes:
    parameters: DeviceMesh
    """FSDP's mesh. Its last dimension shards. With hybrid sharding, a first dimension replicates."""
    experts: DeviceMesh | None = None
    """The ranks over which a layer's experts are spread."""
    expert_parameters: DeviceMesh | None = None
    """FSDP's mesh for the experts, which has the ranks that hold the same experts."""
    context_group: dist.ProcessGroup | None = None
    """The ranks that share a micro-batch."""

    @property
    def shard_group(self) -> dist.ProcessGroup:
        """The ranks that together hold each parameter once."""
        return self.parameters.get_group(self.parameters.ndim - 1)

    def describe(self) -> str:
        *replicas, shards = self.parameters.shape
        parts = [f"FSDP2 shards over {shards} ranks"]
        if replicas:
            parts.append(f"{replicas[0]} nodes each hold a replica")
        if self.context_group:
            parts.append(f"{self.context_group.size()} ranks share each micro-batch")
        if self.experts:
            parts.append(f"experts are spread over {self.experts.size()} ranks")
        return "; ".join(parts)


def build_meshes(recipe: Recipe, device_type: str, *, hybrid: bool) -> TrainerMeshes:
    """All ranks must call this together."""
    train, ranks = recipe.train, recipe.resources.ranks
    shards = recipe.resources.devices_per_node if hybrid else ranks
    replicate = {"replicate": ranks // shards} if shards < ranks else {}

    def mesh(**sizes: int) -> DeviceMesh:
        return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    # On a GPU host, `init_device_mesh` would make a new group even for all ranks.
    assert dist.group.WORLD
    parameters = (
        mesh(**replicate, shard=shards) if replicate else DeviceMesh.from_group(dist.group.WORLD, device_type)
    )
    experts = expert_parameters = context_group = None
    if train.expert_parallel > 1:
        grid = mesh(**replicate, shard=shards // train.expert_parallel, experts=train.expert_parallel)
        experts, expert_parameters = grid["experts"], grid[(*replicate, "shard")]
    if train.context_parallel > 1:
        context_group, _ = dist.new_subgroups(train.context_parallel)
    return TrainerMeshes(parameters, experts, expert_parameters, context_group)
