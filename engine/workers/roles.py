"""Builds the kind of worker that a role needs. A role is `trainer`, or the name of a pool."""

from pathlib import Path

from rlctl.config.schema.engine import Engine
from rlctl.engine.workers.group import display_role
from rlctl.engine.workers.inference_worker import InferenceWorker
from rlctl.engine.workers.interface import NativeWorker, Worker
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.engine.workers.parts.policy import FrozenPolicy
from rlctl.engine.workers.process_group import join_process_group
from rlctl.engine.workers.server_worker import ServerWorker
from rlctl.engine.workers.train_worker import RemoteTeachers, TrainWorker
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan


def open_role(
    plan: Plan, role: str, rank: int, folder: RunFolder, attempt: int, teachers: RemoteTeachers
) -> Worker:
    settings = plan.recipe.pools.get(role)
    if isinstance(settings, Engine) and settings.is_server:
        log = folder.output(attempt, f"{display_role(role)}-{rank}-{settings.engine}")
        return ServerWorker(plan, role, log)
    return open_worker(plan, role, rank, folder.rendezvous(attempt), teachers)


def open_worker(plan: Plan, role: str, rank: int, rendezvous: Path, teachers: RemoteTeachers) -> NativeWorker:
    if role == "trainer" and plan.recipe.algorithm.trains:
        return TrainWorker(plan, rank, rendezvous, teachers)
    pool = None if role == "trainer" else role
    loader = ModelLoader(plan)
    recipe, name = plan.recipe, pool or "policy"
    if (pool or recipe.is_colocated) and recipe.ranks_per_replica(name) > 1:
        devices = recipe.pools[pool].devices_per_node if pool else recipe.resources.devices_per_node
        own_file = rendezvous.with_name(f"{rendezvous.name}-{pool}") if pool else rendezvous
        join_process_group(loader.device.collectives, own_file, rank, devices * recipe.resources.nodes)
        loader.join_replica(name)
    policy = FrozenPolicy(loader, samples=bool(pool) or recipe.is_colocated)
    return InferenceWorker(loader, policy, rank, pool)
