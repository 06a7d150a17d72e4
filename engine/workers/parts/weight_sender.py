"""The sending side of weight sync: gathers the policy's weights, and writes them a bucket at a time."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from rlctl.engine.inference.weight_buckets import Bucket, BucketWriter
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.profiling.phases import phase
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.engine.workers.parts.policy import Policy
from rlctl.engine.workers.rpc import Rpc


class WeightSender:
    def __init__(self, loader: ModelLoader, policy: Policy, rank: int) -> None:
        self._loader, self._policy, self._rank = loader, policy, rank
        self._rollout = loader.recipe.rollout
        self._writer = BucketWriter(self._rollout.bucket_mib * 2**20, loader.device.torch)

    def configure(self, settings: MemorySettings) -> None:
        self._writer.max_bytes = (settings.bucket_mib or self._rollout.bucket_mib) * 2**20

    def policy_weights(self, *, stored: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield `Policy.parameters`. With `stored`, they are named and shaped as in the starting model's
        files, and the buffers that those files hold follow in float32."""
        parameters = self._policy.parameters()
        return self._loader.starting_weights.stored.as_stored(parameters) if stored else parameters

    @Rpc("weight sync")
    @phase("weight sync")
    def pack_bucket(self, index: int, writers: list[int], folder: Path | None) -> Bucket | None:
        """Gather the next bucket, or return None after the last. Index 0 starts a new weight sync. All ranks
        must call together, and those in `writers` write the bucket."""
        if index == 0:
            self._writer.begin(self.policy_weights(stored=self._rollout.is_server))
        return self._writer.pack(folder, writes=self._rank in writers)
