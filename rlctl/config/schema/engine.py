"""The recipe's keys for what samples and teaches: the engine, and its devices."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rlctl.fields import Count, Table, Text, Whole


class Engine(Table):
    """The keys that `[rollout]` and `[[teacher]]` share."""

    engine: Literal["native", "vllm", "sglang"] = "native"
    """What runs the model: rlctl itself, or a server that it starts."""
    python: Text | None = None
    """The interpreter of the environment that has the server. The default is rlctl's own."""
    devices_per_node: Whole = 0
    """Devices of its own on each node. With 0, it takes turns with the trainers on theirs."""
    tensor_parallel: Count = 1
    """The devices that one replica of the server is split over, within a node."""
    expert_parallel: Count = 1
    """Over how many of those the experts of a mixture are spread."""
    memory_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of a device's memory that the server takes. The default is 0.85 of its own devices, and 0.5
    of the trainers'."""
    engine_args: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]*$")], Any] = {}
    """Any other arguments of the server, such as `{ max_num_seqs = 64 }`. A table is passed as JSON."""

    @property
    def is_server(self) -> bool:
        return self.engine != "native"

    @property
    def width(self) -> int:
        """The devices of one worker."""
        return self.tensor_parallel if self.is_server else 1

    @property
    def share(self) -> float:
        return self.memory_share or (0.85 if self.devices_per_node else 0.5)
