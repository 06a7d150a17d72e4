"""The driver's side of weight sync. The driver passes on the paths of buckets, and never the weights."""

import asyncio
import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from rlctl.config.recipe import Recipe
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.faults import OutOfMemory
from rlctl.engine.inference.weight_buckets import Bucket
from rlctl.engine.workers.group import WorkerGroup
from rlctl.engine.workers.interface import NativeWorker, RolloutWorker
from rlctl.engine.workers.parts.weight_sender import WeightSender
from rlctl.engine.workers.server_worker import ServerWorker
from rlctl.errors import RlctlError


class WeightSync:
    def __init__(
        self, trainers: WorkerGroup, samplers: WorkerGroup, recipe: Recipe, model: Path, scratch: Path
    ) -> None:
        """Buckets that go through storage are put in `scratch`, with the configuration from `model`."""
        self._trainers, self._samplers, self._model, self._scratch = trainers, samplers, model, scratch
        self._to_servers = recipe.rollout.is_server
        self._through_storage = recipe.rollout.weight_transfer == "storage"
        self._nodes = recipe.resources.nodes

    async def send(self, ranks: Sequence[int], version: str) -> None:
        """Give idle rollout workers the trainers' weights, which must not change meanwhile."""
        try:
            if self._through_storage:
                self._scratch.mkdir(parents=True, exist_ok=True)
            if self._through_storage and self._to_servers:
                await self._send_as_model_folder(ranks, version)
            else:
                await self._send_by_bucket(ranks, version)
        except OutOfMemory:  # the other trainers may be stuck in a collective, and would not answer
            raise
        except (RlctlError, OSError):
            # If a bucket vanished with its trainer, this call raises the loss of that trainer instead.
            await self._trainers.call_all(NativeWorker.release_device)
            raise
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _writer_for(self, rank: int) -> int:
        """Return the trainer that writes a rollout worker's buckets: in memory, the first on its node."""
        node = rank * self._nodes // self._samplers.size
        return 0 if self._through_storage else node * self._trainers.size // self._nodes

    async def _pack(self, ranks: Sequence[int], index: int) -> list[Bucket]:
        """Return a bucket as every trainer returned it, or nothing after the last bucket."""
        writers = sorted({self._writer_for(rank) for rank in ranks})
        folder = self._scratch if self._through_storage else None
        buckets = await self._trainers.call_all(WeightSender.pack_bucket, index, writers, folder)
        return [bucket for bucket in buckets if bucket]

    async def _load(self, ranks: Sequence[int], buckets: list[Bucket]) -> None:
        await gather_or_cancel(
            self._samplers.call(rank, RolloutWorker.load_bucket, buckets[self._writer_for(rank)])
            for rank in ranks
        )

    async def _send_by_bucket(self, ranks: Sequence[int], version: str) -> None:
        """Have each bucket loaded while the next is packed."""
        servers = ranks if self._to_servers else ()
        await self._samplers.call_ranks(servers, ServerWorker.begin_weight_update)
        indices = itertools.count()
        buckets = await self._pack(ranks, next(indices))
        while buckets:
            # A failed load does not cancel the packing, so that a trainer's error is never lost.
            packed, load_error = await asyncio.gather(
                self._pack(ranks, next(indices)), self._load(ranks, buckets), return_exceptions=True
            )
            if isinstance(packed, BaseException):
                raise packed
            if load_error:
                raise load_error
            buckets = packed
        await self._samplers.call_ranks(servers, ServerWorker.end_weight_update, version)

    async def _send_as_model_folder(self, ranks: Sequence[int], version: str) -> None:
        weight_map: dict[str, str] = {}
        for number in itertools.count():
            buckets = await self._pack(ranks, number)
            if not buckets:
                break
            assert buckets[0].path
            weight_map |= dict.fromkeys(buckets[0].names, buckets[0].path.name)
        index = json.dumps({"metadata": {}, "weight_map": weight_map})
        (self._scratch / "model.safetensors.index.json").write_text(index)
        for path in (self._model / "config.json", *self._model.glob("*.py")):
            shutil.copyfile(path, self._scratch / path.name)
        await self._samplers.call_ranks(ranks, ServerWorker.update_weights_from_disk, self._scratch, version)
