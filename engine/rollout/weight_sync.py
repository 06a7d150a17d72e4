"""The driver's side of giving samplers the trainers' weights. It moves only the names of buckets."""

import json
import shutil
from collections.abc import AsyncIterator, Sequence
from itertools import count
from pathlib import Path

from rlctl.config.recipe import Recipe
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.faults import OutOfMemory
from rlctl.engine.inference.weight_buckets import Bucket
from rlctl.engine.workers.group import WorkerGroup, on_all
from rlctl.errors import RlctlError


class WeightSync:
    def __init__(
        self, trainers: WorkerGroup, samplers: WorkerGroup, recipe: Recipe, model: Path, folder: Path
    ) -> None:
        """`folder` is for buckets that go through storage, and `model` has the configuration beside them."""
        self._trainers, self._samplers, self._model, self._folder = trainers, samplers, model, folder
        self._settings, self._nodes = recipe.rollout, recipe.resources.nodes

    async def to(self, ranks: Sequence[int], label: str) -> None:
        """The trainers' weights must not change meanwhile, and these samplers must be idle."""
        folder = self._folder if self._settings.weight_transfer == "storage" else None
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
            if folder and self._settings.is_server:
                await self._by_folder(ranks, label, folder)
            else:
                await self._by_buckets(ranks, label, folder)
        except OutOfMemory:  # the other trainers may be stuck in a collective, and would not answer
            raise
        except (RlctlError, OSError):
            await on_all(self._trainers, "step_aside")  # if a bucket went with its trainer, that is the news
            raise
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _each(self, ranks: Sequence[int], method: str, *arguments: object) -> None:
        await gather_or_cancel(self._samplers.call(rank, method, *arguments) for rank in ranks)

    def _writer(self, rank: int, folder: Path | None) -> int:
        """The trainer that writes for a sampler: in memory, the first on its node."""
        node = rank * self._nodes // self._samplers.size
        return 0 if folder else node * self._trainers.size // self._nodes

    async def _buckets(self, ranks: Sequence[int], folder: Path | None) -> AsyncIterator[list[Bucket]]:
        writers = sorted({self._writer(rank, folder) for rank in ranks})
        for number in count():
            if not (buckets := await on_all(self._trainers, "pack", number, writers, folder))[0]:
                return
            yield buckets

    async def _by_buckets(self, ranks: Sequence[int], label: str, folder: Path | None) -> None:
        servers = ranks if self._settings.is_server else ()
        await self._each(servers, "open")
        async for buckets in self._buckets(ranks, folder):
            await gather_or_cancel(
                self._samplers.call(rank, "take", buckets[self._writer(rank, folder)]) for rank in ranks
            )
        await self._each(servers, "close", label)

    async def _by_folder(self, ranks: Sequence[int], label: str, folder: Path) -> None:
        files = {
            name: Path(first.path or "").name
            async for first, *_ in self._buckets(ranks, folder)
            for name in first.names
        }
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
        for path in (self._model / "config.json", *self._model.glob("*.py")):
            shutil.copyfile(path, folder / path.name)
        await self._each(ranks, "reload", folder, label)
