"""Finds what a check can know of the nodes that a run may get: their memory, and their numbers of devices."""

import math
from typing import NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.rpc.reports import RunEnvironment
from rlctl.system import machine
from rlctl.system.resources import Memory


class NodeSizes(NamedTuple):
    best: Memory = Memory()
    """The most memory that all of the run's nodes can have."""
    least: Memory = Memory()
    """The least that is known of any node that the run may get."""
    devices: tuple[int, ...] = ()
    """The devices, or for a CPU run the cores, of each node that has the `best` memory."""


def node_sizes(recipe: Recipe, cluster: RunEnvironment | None, *, here: bool) -> NodeSizes:
    """`here` says that the run is placed on this machine. Without a `cluster`, it may wait for any nodes."""
    accelerator = recipe.resources.accelerator
    counts = [getattr(slots, f"{accelerator}s") for slots in cluster.nodes] if cluster else []
    if here:
        memory = Memory(machine.memory_bytes("cpu"), machine.memory_bytes(accelerator))
        return NodeSizes(memory, memory, tuple(counts))
    nodes = [
        (count, Memory(memory.host, memory.host) if accelerator == "cpu" else memory)
        for count, memory in zip(counts, cluster.memory if cluster else [], strict=False)
        if count >= recipe.workers_per_node
    ]
    if len(nodes) < recipe.resources.nodes:
        return NodeSizes()
    hosts, devices = [memory.host for _, memory in nodes], [memory.device for _, memory in nodes]

    def best(sizes: list[int]) -> int:
        """A node whose memory is not known may have any amount."""
        return sorted(sizes, key=lambda size: size or math.inf)[-recipe.resources.nodes]

    least = Memory(min(filter(None, hosts), default=0), min(filter(None, devices), default=0))
    large = tuple(count for count, memory in nodes if memory.device >= best(devices))
    return NodeSizes(Memory(best(hosts), best(devices)), least, large)
