"""Connects to Ray, reserves a run's devices, and places a worker on each."""

import logging
import os
import secrets
import shlex
import sys
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.engine.common.faults import Fault
from rlctl.engine.workers.actor import WorkerActor
from rlctl.engine.workers.group import display_role
from rlctl.engine.workers.heartbeat import Heartbeat
from rlctl.engine.workers.ray_group import RayWorkerGroup
from rlctl.errors import BadInput, describe
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import python
from rlctl.system.node_environment import runtime_variables
from rlctl.system.processes import ATTEMPT_TAG
from rlctl.system.resources import Node


def start_workers(
    folder: RunFolder, attempt: int, plan: Plan, recipe: Recipe, heartbeat: Heartbeat
) -> RayWorkerGroup:
    """Ask for all devices at once, and start every worker. Returns the trainers' group, without waiting."""
    nodes = msgspec.json.decode(folder.placement(attempt).read_bytes(), type=list[Node])
    try:
        ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, TimeoutError, ray.exceptions.RayError) as error:
        raise Fault("Ray", f"it cannot be reached ({describe(error)[:300]})", "lost_ray") from None
    here = ray.get_runtime_context().get_node_id()
    per_node = plan.demand.each.counts
    placement = placement_group(
        [dict(zip(("CPU", "GPU", "NPU"), per_node, strict=True))] * len(nodes),
        bundle_label_selector=[{"ray.io/node-id": node.id or here} for node in nodes],
    )
    bundles = [(node, PlacementGroupSchedulingStrategy(placement, index)) for index, node in enumerate(nodes)]
    remote_bundles = {node.name: bundle for node, bundle in bundles if node.id not in ("", here)}
    servers = {
        name: pool for name, pool in recipe.pools.items() if isinstance(pool, Engine) and pool.is_server
    }
    shared = [sys.executable, plan.draft_model, *(server.python for server in servers.values())]
    shared += [model.folder for model in (plan.model, *plan.scorers.values())]
    _require_shared_storage(remote_bundles, folder.attempt(attempt), [Path(path) for path in shared if path])

    variables = runtime_variables(
        [*recipe.env.set, *recipe.env.secrets], in_cluster=bool(nodes[0].id), multi_node=len(nodes) > 1
    )
    runtime_env = {
        "env_vars": variables | {ATTEMPT_TAG: os.environ.get(ATTEMPT_TAG, "")},
        "py_executable": shlex.join(python("rlctl.engine.workers.launch", str(folder.root))),
    }
    actor_class: Any = ray.remote(WorkerActor)

    def start_group(role: str, devices: int, width: int, pools: dict[str, RayWorkerGroup]) -> RayWorkerGroup:
        """Give each worker `width` of a node's `devices`. With no devices, it shares the trainers'."""
        workers_per_node = (devices or plan.demand.trainers_per_node) // width
        places = [place for place in bundles for _ in range(workers_per_node)]
        cpus, gpus, npus = (
            amount // recipe.workers_per_node * width if devices else 0 for amount in per_node
        )

        def create_actors() -> list[Any]:
            if role == "trainer":
                folder.rendezvous(attempt).unlink(missing_ok=True)
            return [
                actor_class.options(
                    num_cpus=cpus,
                    num_gpus=gpus,
                    resources={"NPU": npus} if npus else None,
                    runtime_env=dict(runtime_env),
                    scheduling_strategy=bundle,
                    # Ray restarts a pool's actor in place, so the trainers' handles to it stay valid.
                    max_restarts=0 if role == "trainer" else -1,
                ).remote(folder, attempt, role, rank, node, recipe.recovery.hang_minutes)
                for rank, (node, bundle) in enumerate(places)
            ]

        return RayWorkerGroup(
            display_role(role),
            create_actors,
            [node for node, _ in places],
            pools,
            heartbeat,
            has_servers=role in servers,
            local=not remote_bundles,
        )

    pools = {
        name: start_group(
            name, pool.devices_per_node, pool.devices_per_worker if isinstance(pool, Engine) else 1, {}
        )
        for name, pool in recipe.pools.items()
    }
    return start_group("trainer", plan.demand.trainers_per_node, 1, pools)


def _require_shared_storage(bundles: dict[str, Any], folder: Path, paths: list[Path]) -> None:
    """Check that each node sees `paths`, reads what is written here, and writes what can be read here."""

    # Ray sends a nested function by value, so the node needs no rlctl to run it.
    def probe(token: Path, echo: Path, paths: list[Path]) -> str:
        try:
            echo.write_text(token.read_text())
            return next((f"{path} is missing there" for path in paths if not path.exists()), "")
        except OSError as error:
            return f"{error.filename}: {error.strerror}"

    if not bundles:
        return
    token = folder / "probe"
    token.write_text(secrets.token_hex(8))
    task: Any = ray.remote(probe)
    echoes = {name: folder / f"probe-{index}" for index, name in enumerate(bundles)}
    references = {
        name: task.options(num_cpus=0, max_retries=0, scheduling_strategy=bundle).remote(
            token, echoes[name], paths
        )
        for name, bundle in bundles.items()
    }
    for name, reference in references.items():
        try:
            problem = ray.get(reference)
        except ray.exceptions.RayError as error:
            raise Fault(f"node {name}", f"it was lost ({describe(error)[:300]})", "lost_node", name) from None
        if problem or not echoes[name].exists() or echoes[name].read_text() != token.read_text():
            raise BadInput(
                f"node {name}",
                f"it shares no storage with the daemon ({problem or 'what it wrote is not seen'})",
                "Give every node the run's folder (`daemon start --runs`), the model and the Python "
                "environment at the same paths. Then `rlctl resume`.",
            )
