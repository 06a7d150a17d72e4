"""The resources that nodes have, and that a run takes."""

from collections.abc import Sequence

from msgspec import Struct

from rlctl.errors import BadInput

KINDS = ("CPU cores", "GPUs", "NPUs")
VISIBLE = {"gpu": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
"""By accelerator, the variable that says which devices a process sees."""
NPU_PREFIX = "npu:"
"""The prefix of an NPU's number in reports, which tells it from a GPU's."""


class Slots(Struct, frozen=True):
    """An amount of cores, GPUs and NPUs."""

    cpus: int = 0
    gpus: int = 0
    npus: int = 0

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.cpus, self.gpus, self.npus

    def __add__(self, other: "Slots") -> "Slots":
        return Slots(self.cpus + other.cpus, self.gpus + other.gpus, self.npus + other.npus)

    def __sub__(self, other: "Slots") -> "Slots":
        return Slots(self.cpus - other.cpus, self.gpus - other.gpus, self.npus - other.npus)

    def holds(self, other: "Slots") -> bool:
        return self.cpus >= other.cpus and self.gpus >= other.gpus and self.npus >= other.npus

    def __str__(self) -> str:
        return ", ".join(f"{kind}: {count}" for kind, count in zip(KINDS, self.counts, strict=True) if count)


class DeviceNames(Struct, frozen=True):
    """One machine's devices, as `CUDA_VISIBLE_DEVICES` and `ASCEND_RT_VISIBLE_DEVICES` name them."""

    gpus: list[str] = []
    npus: list[str] = []

    def slots(self, cpus: int) -> Slots:
        return Slots(cpus, len(self.gpus), len(self.npus))

    def variables(self) -> dict[str, str]:
        """Return the variables with which a process sees these devices and no others."""
        return {VISIBLE["gpu"]: ",".join(self.gpus), VISIBLE["npu"]: ",".join(self.npus)}


class Demand(Struct, frozen=True):
    """A run takes `each` on every one of its nodes, all at once or not at all."""

    each: Slots
    nodes: int = 1
    trainers_per_node: int = 1

    @property
    def devices(self) -> int:
        """The number that a user's cap counts: GPUs or NPUs, or on a CPU, train workers."""
        return self.nodes * max(self.trainers_per_node, self.each.gpus, self.each.npus)

    def __str__(self) -> str:
        return f"{self.each}, on each of {self.nodes} nodes" if self.nodes > 1 else str(self.each)

    def shortage(self, most: Sequence[int], fitting: int) -> str:
        """Describe what is lacking, given the most that any node has of each kind, and how many nodes fit."""
        for kind, need, have in reversed(list(zip(KINDS, self.each.counts, most, strict=True))):
            if need > max(have, 0):
                return f"{kind}: {need} needed, {max(have, 0)} available"
        return f"nodes: {self.nodes} needed, {fitting} available" if fitting < self.nodes else ""

    def require(self, nodes: Sequence[Slots]) -> None:
        """Raise `BadInput` if these nodes could never hold the run."""
        most = [max(kind) for kind in zip(Slots().counts, *(node.counts for node in nodes), strict=True)]
        if shortage := self.shortage(most, sum(node.holds(self.each) for node in nodes)):
            raise BadInput(
                "resources",
                f"the run can never start ({shortage})",
                "Lower resources.devices_per_node, nodes or cpus, or add nodes. "
                "With --wait-for-nodes it is queued all the same.",
            )


class Load(Struct, frozen=True):
    """How busy a node's cores are, or one of its GPUs or NPUs."""

    device: str
    """`cpu`, a GPU's index, or an NPU's after `NPU_PREFIX`."""
    model: str
    busy: float | None
    memory_used: int | None
    memory_total: int | None
    uuid: str = ""


class Memory(Struct, frozen=True):
    """The bytes of a node's memory, where 0 means unknown."""

    host: int = 0
    device: int = 0
    """The memory of the largest GPU or NPU."""


class Node(Struct, frozen=True):
    name: str
    total: Slots
    address: str = "127.0.0.1"
    id: str = ""
    """Ray's node id, which changes when the node rejoins. A daemon's only machine needs none."""
    alive: bool = True
    memory: Memory = Memory()
