"""Resolves a recipe's `auto` resources for the nodes that a cluster has."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlctl.errors import BadInput
from rlctl.system.resources import Demand, Slots

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe


def place(recipe: "Recipe", nodes: Sequence[Slots]) -> tuple["Recipe", Demand]:
    """Return the recipe with its `auto` values resolved for these nodes, and the resources it takes."""
    recipe = recipe.model_copy(deep=True)
    resources = recipe.resources
    workers = recipe.workers_per_node
    cores = min((node.cpus for node in nodes if node.cpus >= workers), default=workers)
    if resources.accelerator == "auto":
        present = sum(nodes, Slots())
        resources.accelerator = "gpu" if present.gpus else "npu" if present.npus else "cpu"
    on_cpu = resources.accelerator == "cpu"
    if resources.cpus == "auto":
        resources.cpus = cores if on_cpu else workers
    if resources.cpus < workers:
        raise BadInput(
            "resources.cpus", f"{workers} workers need a core each", f"Set it to {workers} or more."
        )
    if resources.reward_processes == "auto":
        resources.reward_processes = max(1, min(8, cores // 2))
    if recipe.model.dtype == "auto":
        recipe.model.dtype = "float32" if on_cpu else "bfloat16"
    gpus, npus = (workers if resources.accelerator == kind else 0 for kind in ("gpu", "npu"))
    return recipe, Demand(Slots(resources.cpus, gpus, npus), resources.nodes, resources.devices_per_node)
