"""The keys that choose an inference engine and its devices."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rlctl.fields import Count, FilePath, Table, Whole


class Engine(Table):
    """The keys that `[rollout]` and `[[teacher]]` share."""

    engine: Literal["native", "vllm", "sglang"] = "native"
    """The inference engine: rlctl's own, or a vLLM or SGLang server that rlctl starts."""
    python: FilePath | None = None
    """The Python interpreter of the environment in which the server is installed. The default is rlctl's
    interpreter."""
    devices_per_node: Whole = 0
    """Dedicated devices for this model on each node. With 0, the model is colocated with the train workers,
    and takes turns with them."""
    tensor_parallel: Count = 1
    """The tensor-parallel size of each server replica. A replica stays within one node."""
    expert_parallel: Count = 1
    """For an MoE model, the number of a replica's devices that the experts are spread over. In the native
    engine, each of them has a copy of the other weights, and samples its own completions."""
    pipeline_parallel: Count = 1
    """For the native engine, the number of devices that a replica's layers are split over, with their KV
    cache. A native replica has `pipeline_parallel` times `expert_parallel` devices, within one node."""
    memory_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The fraction of a device's memory that the server takes, like vLLM's `gpu_memory_utilization`. The
    default is 0.85 on dedicated devices, and 0.5 when colocated."""
    engine_args: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]*$")], Any] = {}
    """Further arguments for the server, such as `{ max_num_seqs = 64 }`. A value that is a table is passed as
    JSON."""

    @property
    def is_server(self) -> bool:
        return self.engine != "native"

    @property
    def devices_per_worker(self) -> int:
        """The number of devices that one worker takes."""
        return self.tensor_parallel if self.is_server else 1

    @property
    def ranks_per_replica(self) -> int:
        """The number of workers that hold one copy of the model between them. A server is one worker."""
        return 1 if self.is_server else self.pipeline_parallel * self.expert_parallel

    @property
    def resolved_memory_share(self) -> float:
        """`memory_share`, or its default."""
        return self.memory_share or (0.85 if self.devices_per_node else 0.5)
