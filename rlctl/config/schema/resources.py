"""The `[resources]` table."""

from typing import Annotated, Literal

from pydantic import Field

from rlctl.fields import Auto, Count, Table


class Resources(Table):
    accelerator: Literal["auto", "cpu", "gpu", "npu"] = "auto"
    """The kind of device. `auto` is `gpu` if the daemon has a GPU, else `npu` if it has an NPU, else
    `cpu`."""
    nodes: Count = 1
    """The number of machines that the run uses."""
    devices_per_node: Count = 1
    """The GPUs or NPUs that train on each node. On a CPU, this is the number of train worker processes."""
    cpus: Auto | Count = "auto"
    """The CPU cores on each node, which its workers share. A worker's share is its number of threads. For
    each GPU or NPU, `auto` takes half of the node's cores per device, at least 1 and at most 8. For a CPU
    run, it takes all cores of the smallest node."""
    reward_processes: Auto | Annotated[int, Field(ge=1, le=1024)] = "auto"
    """The number of processes that compute rewards, on the daemon's host. `auto` is half of a node's cores,
    and at most 8."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices_per_node
