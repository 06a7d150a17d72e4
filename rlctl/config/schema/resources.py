"""The `[resources]` table."""

from typing import Annotated, Literal

from pydantic import Field

from rlctl.fields import (
    Auto,
    Count,
    Table,
)


class Resources(Table):
    accelerator: Literal["auto", "cpu", "gpu", "npu"] = "auto"
    """`auto` is `gpu` where the daemon has one, and otherwise `npu` where it has one of those."""
    nodes: Count = 1
    """Machines."""
    devices_per_node: Count = 1
    """GPUs or NPUs that train; on a CPU, trainer processes."""
    cpus: Auto | Count = "auto"
    """Cores on each node, shared by its workers. `auto` is one per device, and for a CPU run, all that the
    smallest node has."""
    reward_processes: Auto | Annotated[int, Field(ge=1, le=1024)] = "auto"
    """Processes that compute rewards, on the daemon's host. `auto` is half a node's cores, at most 8."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices_per_node
