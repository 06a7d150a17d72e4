"""Divides a process group into replicas of consecutive ranks."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from rlctl.config.schema.engine import Engine
from rlctl.engine.parallel.expert_share import ExpertShare
from rlctl.engine.parallel.pipeline import PipelineStage
from rlctl.engine.parallel.replica import ONE_RANK, Replica


def join_replica(engine: Engine, device: torch.device, dtype: torch.dtype) -> Replica:
    """Return this rank's part. All ranks of the process group must call this together."""
    replicas = dist.get_world_size() // engine.ranks_per_replica
    sizes = replicas, engine.pipeline_parallel, engine.expert_parallel
    mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("replicas", "stages", "experts"))
    stage = PipelineStage(mesh.get_group("stages")) if engine.pipeline_parallel > 1 else ONE_RANK
    return ExpertShare(mesh["experts"], stage, replicas, dtype) if engine.expert_parallel > 1 else stage
