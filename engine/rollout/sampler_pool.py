"""The driver's side of samplers that are no trainers: it keeps them awake, current, and asked.

Weights change only while a sampler is idle, so that each reply is of one version.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Completion, Request
from rlctl.engine.rollout.dispatch import Dispatcher
from rlctl.engine.rollout.weight_sync import WeightSync
from rlctl.engine.workers.group import WorkerGroup, on_all
from rlctl.engine.workers.pools import Pool, Replaced


class SamplerPool:
    def __init__(
        self,
        pool: Pool,
        model: str,
        handover: WeightSync | None = None,
        hosts: WorkerGroup | None = None,
        timing: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """With no `handover`, its weights never change. `hosts` are the trainers whose devices it uses."""
        self._pool, self._handover, self._hosts, self._timing = pool, handover, hosts, timing
        self._dispatcher, self._ranks = Dispatcher(pool, model), range(pool.size)
        self.end = self._dispatcher.end
        self._version: int | None = 0 if model == "policy" else None
        self._editions = 0
        self._outdated, self._asleep = set(self._ranks), bool(hosts)
        self._versions = [self._version] * pool.size
        self._asked = [0] * pool.size
        self._one_is_idle, self._trainers_free = asyncio.Event(), asyncio.Lock()
        self._catching_up: asyncio.Task[None] | None = None

    def outdate(self, version: int) -> None:
        """The trainers have new weights, for all requests from now on."""
        self._version, self._outdated = version, set(self._ranks)

    async def sample(self, request: Request) -> Completion:
        rank = self._dispatcher.rank(request.key)
        while True:
            await self.sync_weights()
            self._asked[rank] += 1
            try:
                with contextlib.suppress(Replaced):
                    return replace(await self._dispatcher.sample(request), version=self._versions[rank])
            finally:
                self._asked[rank] -= 1
                if not self._asked[rank]:
                    self._one_is_idle.set()

    @property
    def _is_ready(self) -> bool:
        return not (self._outdated or self._pool.new or self._asleep)

    async def sync_weights(self) -> None:
        """All who wait go on at the same moment and in order, so that a group still arrives together."""
        while self._catching_up or not self._is_ready:
            self._catching_up = self._catching_up or asyncio.create_task(self._make_ready())
            await asyncio.shield(self._catching_up)

    async def _make_ready(self) -> None:
        while not self._is_ready:
            ranks = sorted(self._ranks if self._asleep else self._outdated | self._pool.new)
            await self._idle(ranks)
            self._pool.new.difference_update(ranks)
            try:
                with self._timing():
                    await self._bring_up(ranks)
            except Replaced:
                self._outdated.update(ranks)  # the others may have only some of the buckets
        self._catching_up = None

    async def _idle(self, ranks: Sequence[int]) -> None:
        while any(self._asked[rank] for rank in ranks):
            self._one_is_idle.clear()
            await self._one_is_idle.wait()

    async def _bring_up(self, ranks: Sequence[int]) -> None:
        async with self._trainers_free:
            self._outdated.difference_update(ranks)
            self._editions += 1
            version = self._version
            await self.make_room()
            if self._handover:
                await self._handover.to(ranks, f"{version}.{self._editions}")
            if self._hosts:
                await self.make_room()
                await gather_or_cancel(self._pool.call(rank, "wake") for rank in ranks)
                self._asleep = False
            for rank in ranks:
                self._versions[rank] = version

    async def make_room(self) -> None:
        if self._hosts:
            await on_all(self._hosts, "step_aside")

    @contextlib.asynccontextmanager
    async def giving_way(self, *, to_an_update: bool) -> AsyncIterator[None]:
        """For the trainers' work. No weights are handed over in the middle of an update."""
        if self._hosts and not self._asleep:
            await self._idle(self._ranks)
            with self._timing():
                await on_all(self._pool, "sleep")
            self._asleep = True
        async with self._trainers_free if to_an_update else contextlib.nullcontext():
            yield
