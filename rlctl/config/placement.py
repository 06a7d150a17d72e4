"""Resolves a recipe's `auto` resources for the nodes that a cluster has."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlctl.errors import BadInput
from rlctl.system.resources import Demand, Slots

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe

_MAX_CORES_PER_DEVICE = 8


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
    gpus, npus = (workers if resources.accelerator == kind else 0 for kind in ("gpu", "npu"))
    if resources.cpus == "auto":
        resources.cpus = cores if on_cpu else workers * _cores_per_device(Slots(workers, gpus, npus), nodes)
    if resources.cpus < workers:
        raise BadInput(
            "resources.cpus", f"{workers} workers need a core each", f"Set it to {workers} or more."
        )
    if resources.reward_processes == "auto":
        resources.reward_processes = max(1, min(8, cores // 2))
    if recipe.model.dtype == "auto":
        recipe.model.dtype = "float32" if on_cpu else "bfloat16"
    return recipe, Demand(Slots(resources.cpus, gpus, npus), resources.nodes, resources.devices_per_node)


def forget_cores(table: dict[str, Any], changed_keys: Sequence[str]) -> None:
    """Have a placed recipe's cores chosen again, if its devices are changed and its cores are not."""
    changes_devices = any(
        key.endswith((".devices_per_node", "resources.accelerator")) for key in changed_keys
    )
    if changes_devices and "resources.cpus" not in changed_keys:
        table["resources"]["cpus"] = "auto"


def _cores_per_device(least: Slots, nodes: Sequence[Slots]) -> int:
    """Return the threads for a GPU's or an NPU's worker, on the nodes that hold at least `least`.

    It gets half of its device's share of the cores. So runs can fill every device of a node, and the other
    half is left for drivers, rewards and tools, which reserve no cores.
    """
    shares = [node.cpus // (node.gpus + node.npus) for node in nodes if node.holds(least)]
    return max(1, min(_MAX_CORES_PER_DEVICE, min(shares, default=0) // 2))
