"""What a machine has, and what a recipe takes of it."""

import os
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from rlctl.errors import BadInput

if TYPE_CHECKING:
    from rlctl.recipe import Recipe


class Slots(msgspec.Struct, frozen=True):
    """An amount of cores and GPUs."""

    cpus: int = 0
    gpus: int = 0

    def __sub__(self, other: "Slots") -> "Slots":
        return Slots(self.cpus - other.cpus, self.gpus - other.gpus)

    def shortage(self, wanted: "Slots") -> str:
        """Which resource is short, in words, or nothing if `wanted` fits."""
        for name, need, have in (("GPUs", wanted.gpus, self.gpus), ("CPU cores", wanted.cpus, self.cpus)):
            if need > have:
                return f"{name}: {need} needed, {max(have, 0)} available"
        return ""

    def require(self, wanted: "Slots") -> None:
        if shortage := self.shortage(wanted):
            raise BadInput(
                "resources",
                f"the run can never start ({shortage})",
                "Lower resources.devices_per_node or resources.cpus, or change resources.accelerator.",
            )


def count_cpus() -> int:
    """The cores that this process may use, counting a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):
        return cores


def memory_bytes(accelerator: str) -> int:
    """The largest GPU's, or the host's, counting a container's limit. 0 if it is not known."""
    if accelerator == "gpu":
        return max((int(size) for size in _ask_gpus("memory.total") if size.isdecimal()), default=0) * 2**20
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return installed


def _ask_gpus(field: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def find_gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    present, visible = _ask_gpus("index"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    return [name for name in map(str.strip, visible.split(",")) if name in present or "-" in name[1:]]


def place(recipe: "Recipe", machine: Slots) -> tuple["Recipe", Slots]:
    """Settle the recipe's `auto` values that depend on the machine, and say what the run will hold."""
    recipe = recipe.model_copy(deep=True)
    resources, ranks = recipe.resources, recipe.resources.devices_per_node
    if resources.nodes > 1:
        raise BadInput(
            "resources.nodes",
            f"the run can never start (nodes: {resources.nodes} needed, 1 available)",
            "Set it to 1.",
        )
    if resources.accelerator == "auto":
        resources.accelerator = "gpu" if machine.gpus else "cpu"
    on_gpu = resources.accelerator == "gpu"
    if resources.cpus == "auto":
        resources.cpus = ranks if on_gpu else max(ranks, machine.cpus)
    if resources.cpus < ranks:
        raise BadInput("resources.cpus", f"{ranks} trainers need a core each", f"Set it to {ranks} or more.")
    if resources.reward_processes == "auto":
        resources.reward_processes = max(1, min(8, machine.cpus // 2))
    if recipe.model.dtype == "auto":
        recipe.model.dtype = "bfloat16" if on_gpu else "float32"
    demand = Slots(cpus=resources.cpus, gpus=ranks if on_gpu else 0)
    machine.require(demand)
    return recipe, demand
