"""Routes generation requests to rollout workers, and tracks the weight version that they should have."""

import contextlib
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlctl.config.recipe import Recipe
from rlctl.engine.common.trajectory import Completion, DraftCounts, Request
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.engine.rollout.dispatch import Dispatcher
from rlctl.engine.rollout.sampler_pool import SamplerPool
from rlctl.engine.rollout.weight_sync import WeightSync
from rlctl.engine.workers.replicas import Replicas
from rlctl.engine.workers.run_workers import RunWorkers
from rlctl.engine.workers.server_worker import ServerWorker
from rlctl.run.plan import Plan


class RolloutRouter:
    def __init__(
        self, workers: RunWorkers, recipe: Recipe, plan: Plan, scratch: Path, timer: StepTimer
    ) -> None:
        self._workers = workers
        self._version = 0
        self._servers_draft = recipe.rollout.is_server and recipe.rollout.always_drafts
        self._drafts = DraftCounts()
        self._policy_pool: SamplerPool | None = None
        """None if the train workers sample the policy themselves, and so need no weight sync."""
        if pool := workers.pools.get("policy"):
            weight_sync = WeightSync(workers.trainers, pool, recipe, Path(plan.model.folder), scratch)
            self._policy_pool = SamplerPool(
                pool,
                "policy",
                weight_sync if recipe.algorithm.trains or plan.starts_from_checkpoint else None,
                colocated_with=None if recipe.rollout.devices_per_node else workers.trainers,
                timing=partial(timer.phase, "weights"),
            )
        self._samplers: dict[str, Dispatcher | SamplerPool] = {
            "policy": self._policy_pool
            or Dispatcher(Replicas(workers.trainers, recipe.ranks_per_replica("policy")))
        }
        for name in recipe.scorers:
            pool = workers.pools.get(name)
            self._samplers[name] = SamplerPool(pool, name) if pool else Dispatcher(workers.trainers, name)

    async def sample(self, request: Request) -> Completion:
        completion = await self._samplers[request.model].sample(request)
        self._drafts = self._drafts.plus(completion.drafts)
        if request.model == "policy" and not self._policy_pool:
            return replace(completion, version=self._version)
        return completion

    async def probe(self, request: Request) -> Completion:
        """See `SamplerPool.probe`. Only an asynchronous run probes, and its policy has a pool."""
        assert self._policy_pool
        return await self._policy_pool.probe(request)

    def end_episode(self, episode: Request) -> None:
        self._samplers[episode.model].end_episode(episode.key)

    def mark_stale(self, version: int | None = None) -> None:
        """Note that the trainers' weights have changed. `version` is the number of steps trained so far."""
        if version is not None:
            self._version = version
        if self._policy_pool:
            self._policy_pool.mark_stale(self._version)

    def mark_changing(self) -> None:
        """Note that the trainers' weights are about to be between two versions, until `mark_stale`."""
        if self._policy_pool:
            self._policy_pool.mark_changing()

    async def sync_weights(self) -> None:
        if self._policy_pool:
            await self._policy_pool.sync_weights()

    def trainers_turn(self, *, updates_weights: bool = False) -> AbstractAsyncContextManager[None]:
        """Return the context for any work on the train workers. See `SamplerPool.trainers_turn`."""
        if self._policy_pool:
            return self._policy_pool.trainers_turn(updates_weights=updates_weights)
        return contextlib.nullcontext()

    async def take_metrics(self) -> dict[str, float]:
        """Return the acceptance rate of speculative decoding since the last call, if there is one."""
        if self._servers_draft and self._policy_pool:
            await self._policy_pool.release_trainers_devices()  # a server found dead now is restarted at once
            for counts in await self._workers.pools["policy"].call_all(ServerWorker.take_draft_counts):
                self._drafts = self._drafts.plus(counts)
        drafted, accepted = self._drafts
        self._drafts = DraftCounts()
        return {"speculation/acceptance": accepted / drafted} if drafted else {}
