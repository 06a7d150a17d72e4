"""Drives a pool of rollout workers: wakes them, syncs their weights, and retries a lost worker's requests.

A weight sync interrupts the completions under way, and resumes them once the last bucket is loaded. So a
worker has no request while its weights change, and recomputes its KV cache with the new weights.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from rlctl.engine.common.trajectory import Completion, Request
from rlctl.engine.rollout.dispatch import Dispatcher
from rlctl.engine.rollout.weight_sync import WeightSync
from rlctl.engine.workers.group import WorkerGroup
from rlctl.engine.workers.interface import NativeWorker
from rlctl.engine.workers.pools import Pool, WorkerReplaced
from rlctl.engine.workers.server_worker import ServerWorker


class SamplerPool:
    def __init__(
        self,
        pool: Pool,
        model: str,
        weight_sync: WeightSync | None = None,
        colocated_with: WorkerGroup | None = None,
        timing: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """With no `weight_sync`, the weights never change. `colocated_with` is the trainers' group, if the
        pool's servers share its devices."""
        self._pool, self._weight_sync, self._trainers, self._timing = (
            pool,
            weight_sync,
            colocated_with,
            timing,
        )
        self._dispatcher = Dispatcher(pool, model)
        self.end_episode = self._dispatcher.end_episode
        self._ranks = range(pool.size)
        self._version: int | None = 0 if model == "policy" else None
        self._rank_versions = [self._version] * pool.size
        self._sync_count = 0
        self._stale = set(self._ranks)
        self._asleep = colocated_with is not None
        self._in_flight = [0] * pool.size
        self._rank_became_idle = asyncio.Event()
        self._weights_lock = asyncio.Lock()
        self._trainers_have_version = asyncio.Event()
        """Clear from a step's first update to the step's end, while the weights have no version number."""
        self._trainers_have_version.set()
        self._is_shared = [asyncio.Event() for _ in self._ranks]
        """Clear while a probe has the worker to itself."""
        for is_shared in self._is_shared:
            is_shared.set()
        self._syncing: asyncio.Task[None] | None = None

    def mark_stale(self, version: int) -> None:
        """Note that the trainers have new weights, which all requests from now on must use."""
        self._version = version
        self._stale = set(self._ranks)
        self._trainers_have_version.set()

    def mark_changing(self) -> None:
        """Hold weight syncs back until `mark_stale`. Call this in a `trainers_turn` that updates weights."""
        self._trainers_have_version.clear()

    async def sample(self, request: Request) -> Completion:
        completion = await self._sample_part(request)
        while completion.finish == "interrupted":
            rest = await self._sample_part(replace(request, resumed=completion.tokens))
            completion = completion.followed_by(rest)
        return completion

    async def probe(self, request: Request) -> Completion:
        """Sample a short completion from the newest weights, ahead of its worker's other requests.

        The trainers wait for it, and should not also wait until the other completions are recomputed.
        """
        rank = self._dispatcher.rank(request.key)
        self._is_shared[rank].clear()
        try:
            await self.sync_weights()
            await self._dispatcher.interrupt(rank)  # in case that another request began the sync earlier
            return await self._sample_part(request, is_probe=True)
        finally:
            self._is_shared[rank].set()

    async def _sample_part(self, request: Request, *, is_probe: bool = False) -> Completion:
        """Sample from one weight version, until the completion ends or is interrupted."""
        rank = self._dispatcher.rank(request.key)
        while True:
            await self.sync_weights()
            if not is_probe and not self._is_shared[rank].is_set():
                await self._is_shared[rank].wait()
                continue
            self._in_flight[rank] += 1
            try:
                with contextlib.suppress(WorkerReplaced):
                    return replace(await self._dispatcher.sample(request), version=self._rank_versions[rank])
            finally:
                self._in_flight[rank] -= 1
                if not self._in_flight[rank]:
                    self._rank_became_idle.set()

    @property
    def _is_ready(self) -> bool:
        return not (self._stale or self._pool.replaced or self._asleep)

    async def sync_weights(self) -> None:
        """Wait until every worker is awake with the newest weights. All callers then go on at once and in
        order, so that a group's requests still arrive together."""
        while self._syncing or not self._is_ready:
            self._syncing = self._syncing or asyncio.create_task(self._sync_until_ready())
            await asyncio.shield(self._syncing)

    async def _sync_until_ready(self) -> None:
        while not self._is_ready:
            await self._trainers_have_version.wait()
            ranks = sorted(self._ranks if self._asleep else self._stale | self._pool.replaced)
            await asyncio.gather(*map(self._dispatcher.interrupt, ranks))
            await self._drain(ranks)  # each interrupted part must get its version before that changes
            try:
                with self._timing():
                    await self._sync_and_wake(ranks)
            except WorkerReplaced:
                self._stale.update(ranks)  # the other ranks may have only some of the buckets
        self._syncing = None

    async def _drain(self, ranks: Sequence[int]) -> None:
        while any(self._in_flight[rank] for rank in ranks):
            self._rank_became_idle.clear()
            await self._rank_became_idle.wait()

    async def _sync_and_wake(self, ranks: Sequence[int]) -> None:
        async with self._weights_lock:
            if not self._trainers_have_version.is_set():  # an update got the lock first
                return
            self._pool.replaced.difference_update(ranks)
            self._stale.difference_update(ranks)
            self._sync_count += 1
            version = self._version
            await self.release_trainers_devices()
            if self._weight_sync:
                await self._weight_sync.send(ranks, f"{version}.{self._sync_count}")
            if self._trainers:
                await self.release_trainers_devices()
                await self._pool.call_ranks(ranks, ServerWorker.wake)
                self._asleep = False
            for rank in ranks:
                self._rank_versions[rank] = version

    async def release_trainers_devices(self) -> None:
        if self._trainers:
            await self._trainers.call_all(NativeWorker.release_device)

    @contextlib.asynccontextmanager
    async def trainers_turn(self, *, updates_weights: bool) -> AsyncIterator[None]:
        """Put colocated servers to sleep for the trainers' work. No weight sync runs during an update."""
        if self._trainers and not self._asleep:
            await self._drain(self._ranks)
            with self._timing():
                await self._pool.call_all(ServerWorker.sleep)
            self._asleep = True
        async with self._weights_lock if updates_weights else contextlib.nullcontext():
            yield
