"""All that sample in a run, by model, and the version of the policy that they are to have."""

import contextlib
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlctl.config.recipe import Recipe
from rlctl.engine.common.trajectory import Completion, Request
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.engine.rollout.dispatch import Dispatcher
from rlctl.engine.rollout.sampler_pool import SamplerPool
from rlctl.engine.rollout.weight_sync import WeightSync
from rlctl.engine.workers.group import WorkerGroup, on_all
from rlctl.run.plan import Plan


class RolloutRouter:
    def __init__(
        self, workers: WorkerGroup, recipe: Recipe, plan: Plan, scratch: Path, clock: StepTimer
    ) -> None:
        self._workers, self._version = workers, 0
        self._speculates = (
            recipe.generates and recipe.rollout.is_server and recipe.rollout.speculation != "none"
        )
        self._samplers: dict[str, Dispatcher | SamplerPool] = {
            name: SamplerPool(workers.pools[name], name)
            if name in workers.pools
            else Dispatcher(workers, name)
            for name in ("policy", *recipe.scorers)
        }
        self._apart: SamplerPool | None = None
        if pool := workers.pools.get("policy"):
            handover = WeightSync(workers, pool, recipe, Path(plan.model.folder), scratch)
            self._samplers["policy"] = self._apart = SamplerPool(
                pool,
                "policy",
                handover if recipe.algorithm.trains or plan.source else None,
                hosts=None if recipe.rollout.devices_per_node else workers,
                timing=partial(clock.phase, "weights"),
            )

    async def sample(self, request: Request) -> Completion:
        reply = await self._samplers[request.model].sample(request)
        return reply if self._apart or request.model != "policy" else replace(reply, version=self._version)

    def end(self, episode: Request) -> None:
        self._samplers[episode.model].end(episode.key)

    def outdate(self, version: int | None = None) -> None:
        """The trainers' weights have changed. A `version` is the number of steps that they have had."""
        self._version = self._version if version is None else version
        if self._apart:
            self._apart.outdate(self._version)

    async def sync_weights(self) -> None:
        if self._apart:
            await self._apart.sync_weights()

    def giving_way(self, *, to_an_update: bool = False) -> AbstractAsyncContextManager[None]:
        return self._apart.giving_way(to_an_update=to_an_update) if self._apart else contextlib.nullcontext()

    async def take_metrics(self) -> dict[str, float]:
        if not (self._speculates and self._apart):
            return {}
        await self._apart.make_room()  # a server that is found dead now is started again at once
        counts = await on_all(self._workers.pools["policy"], "take_guesses")
        guessed, accepted = (sum(one[kind] for one in counts) for kind in (0, 1))
        return {"speculation/acceptance": accepted / guessed} if guessed else {}
