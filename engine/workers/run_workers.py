"""All the workers of a run: the trainers' group, and a pool for each model with workers of its own."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.workers.group import TrainerGroup, WorkerGroup, visible_devices
from rlctl.engine.workers.interface import LoadReport, NativeWorker, Worker
from rlctl.engine.workers.parts.reward_models import RewardModels
from rlctl.engine.workers.pools import Pool
from rlctl.engine.workers.server_worker import ServerWorker
from rlctl.rewards.types import RewardInput, RewardOutput

_PENDING_REWARDS_PER_RANK = 16  # few, since generation queues behind them


class RunWorkers:
    def __init__(self, trainers: TrainerGroup, pools: Mapping[str, Pool]) -> None:
        """`pools` has the keys of `Recipe.pools`."""
        self.trainers, self.pools = trainers, pools
        self._reward_turns = itertools.count()
        self._reward_slots = asyncio.Semaphore(_PENDING_REWARDS_PER_RANK * trainers.size)

    def scoring_group(self, model: str) -> WorkerGroup:
        """Return the group that scores with a model. The trainers score the policy, whoever samples it."""
        return self.trainers if model == "policy" else self.pools.get(model, self.trainers)

    async def load_models(
        self, settings: MemorySettings, start: Path | None, colocated: Sequence[str]
    ) -> list[LoadReport]:
        """Load every worker's models, and return the trainers' reports.

        `colocated` names the pools of servers on the trainers' devices. They start last, one pool after
        another, since a server measures the memory that is free when it starts.
        """
        separate = [pool for name, pool in self.pools.items() if name not in colocated]
        reports = await gather_or_cancel(
            group.call_all(Worker.load_models, settings, start) for group in (self.trainers, *separate)
        )
        for name in colocated:
            pool = self.pools[name]
            await self.trainers.call_all(NativeWorker.release_device)
            width = self.trainers.size // pool.size
            shares = [self.trainers.devices[rank * width : (rank + 1) * width] for rank in range(pool.size)]
            await gather_or_cancel(
                pool.call(rank, ServerWorker.use_devices, visible_devices(share))
                for rank, share in enumerate(shares)
            )
            await pool.call_all(Worker.load_models, settings, start)
        return reports[0]

    async def set_memory_settings(self, settings: MemorySettings) -> None:
        groups = (self.trainers, *self.pools.values())
        await gather_or_cancel(group.call_all(Worker.set_memory_settings, settings) for group in groups)

    async def reward(self, model: str, reward_input: RewardInput) -> RewardOutput:
        """Score a completion with a reward model. The workers that hold the model take turns."""
        async with self._reward_slots:
            group = self.scoring_group(model)
            rank = next(self._reward_turns) % group.size
            return await group.call(rank, RewardModels.reward, model, reward_input)
