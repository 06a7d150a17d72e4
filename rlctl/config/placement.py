"""Resolves a recipe's `auto` resources for the nodes that a cluster has."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlctl.errors import BadInput

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe
from rlctl.system.resources import Demand, Slots


def place(recipe: "Recipe", nodes: Sequence[Slots]) -> tuple["Recipe", Demand]:
    """Settle the recipe's `auto` values that depend on the nodes, and say what the run will hold."""
    recipe = recipe.model_copy(deep=True)
    resources, ranks = recipe.resources, recipe.workers_per_node
    cores = min((node.cpus for node in nodes if node.cpus >= ranks), default=ranks)
    if resources.accelerator == "auto":
        present = sum(nodes, Slots())
        resources.accelerator = "gpu" if present.gpus else "npu" if present.npus else "cpu"
    on_cpu = resources.accelerator == "cpu"
    if resources.cpus == "auto":
        resources.cpus = cores if on_cpu else ranks
    if resources.cpus < ranks:
        raise BadInput("resources.cpus", f"{ranks} workers need a core each", f"Set it to {ranks} or more.")
    if resources.reward_processes == "auto":
        resources.reward_processes = max(1, min(8, cores // 2))
    if recipe.model.dtype == "auto":
        recipe.model.dtype = "float32" if on_cpu else "bfloat16"
    gpus, npus = (ranks if resources.accelerator == kind else 0 for kind in ("gpu", "npu"))
    return recipe, Demand(Slots(resources.cpus, gpus, npus), resources.nodes, resources.devices_per_node)
