"""One rank of the trainer, with an inference worker colocated on its device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Completion, Floats, Key, Request, Trajectory
from rlctl.engine.losses.base import Loss, Update
from rlctl.engine.models import memory_estimate
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.profiling.phases import phase
from rlctl.engine.trainer.teachers import TeacherClient, Teachers
from rlctl.engine.workers.inference_worker import InferenceWorker
from rlctl.engine.workers.interface import LoadReport, NativeWorker, Teacher
from rlctl.engine.workers.parts.checkpoint_shards import CheckpointShards
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.engine.workers.parts.trained_policy import TrainedPolicy
from rlctl.engine.workers.process_group import join_process_group
from rlctl.engine.workers.rpc import Call, Rpc
from rlctl.run.plan import Plan

BeginCall = Callable[[Call], Callable[[], Any]]
"""Begins a call to one worker, and returns a function that waits for the result."""
RemoteTeachers = Mapping[str, Sequence[BeginCall]]
"""The workers of each teacher that has a pool."""


class _TeacherClient(TeacherClient):
    def __init__(self, begin: BeginCall) -> None:
        self._begin = begin

    def begin_hidden_states(self, trajectories: list[Trajectory], name: str) -> Callable[[], Any]:
        return self._begin(Call.of(Teacher.hidden_states, trajectories, name))

    def begin_lm_head(self, name: str) -> Callable[[], Any]:
        return self._begin(Call.of(Teacher.lm_head, name))


class TrainWorker(NativeWorker):
    def __init__(
        self, plan: Plan, rank: int, rendezvous: Path, teachers: RemoteTeachers | None = None
    ) -> None:
        """Open the device, and join the other ranks through the file `rendezvous`, which needs no port."""
        self._plan, self._loader = plan, ModelLoader(plan)
        self._policy = TrainedPolicy(self._loader)
        self.inference = InferenceWorker(self._loader, self._policy, rank)
        self._release_kv_cache = self.inference.generator.release
        self.checkpoints = CheckpointShards(self._policy.trainers, self._loader.device, rank)
        self.parts = self.checkpoints, *self.inference.parts
        self._teachers = self._connect_teachers(rank, teachers or {})
        backend, ranks = self._loader.device.collectives, self._loader.recipe.resources.ranks
        if ranks > 1 or (memory_estimate.is_sharded(self._loader.recipe) and not dist.is_initialized()):
            join_process_group(backend, rendezvous, rank, ranks)
        if plan.recipe.is_colocated and plan.recipe.rollout.ranks_per_replica > 1:
            self._loader.join_replica("policy")

    def _connect_teachers(self, rank: int, remote: RemoteTeachers) -> Teachers:
        def begin_local(call: Call) -> Callable[[], Any]:
            return partial(call.run, [self.inference.teachers])

        workers: dict[str, list[BeginCall]] = {
            name: [begin_local] for name in (*self.inference.model_names, "average")
        }
        for name, pool in remote.items():
            first = rank % len(pool)  # so that the ranks do not all ask the same worker at once
            workers[name] = [*pool[first:], *pool[:first]]
        clients = {name: [_TeacherClient(begin) for begin in pool] for name, pool in workers.items()}
        return Teachers(clients, self._loader.device.torch, self._plan.real_tokens)

    def tune(self) -> MemorySettings:
        return self.inference.tune()

    def load_models(self, settings: MemorySettings, start: Path | None = None) -> LoadReport:
        return self.inference.load_models(settings, start)

    def set_memory_settings(self, settings: MemorySettings) -> None:
        self.inference.set_memory_settings(settings)

    def sample(
        self,
        requests: dict[int, Request],
        cancelled: list[int],
        model: str = "policy",
        ended: Sequence[Key] = (),
        interrupt: bool = False,
    ) -> dict[int, Completion]:
        if requests and model == "policy":
            self.inference.generator.release_idle(keep=model)  # merging an adapter needs memory
            with phase("copying weights"):
                self._policy.set_sampling(True)
        return self.inference.sample(requests, cancelled, model, ended, interrupt)

    def score(self, trajectories: Sequence[Trajectory], model: str, sampling: Sampling) -> list[Floats]:
        if model in self._plan.scorers:
            return self.inference.score(trajectories, model, sampling)
        self._release_kv_cache()
        with phase("scoring"):
            return self._policy.score(trajectories, model, sampling)

    def fingerprint(self, model: str) -> str:
        return self.inference.fingerprint(model)

    def release_device(self) -> None:
        if self._loader.placement.on_host:
            self._teachers.free_lm_heads()
        self.inference.release_device()

    @Rpc("training")
    def train(
        self, trajectories: Sequence[Trajectory], loss: Loss, lr: float | None, model: str = "policy"
    ) -> Update:
        """Take one optimizer step on this rank's share of a mini-batch. With no `lr`, only get the loss."""
        self._release_kv_cache()
        with phase("scoring" if lr is None else "training"):
            return self._policy.trainers[model].train(trajectories, loss, lr, self._teachers)

    @Rpc("copying weights")
    @phase("copying weights")
    def update_ema(self, name: str, rate: float) -> None:
        """Update an EMA copy of the policy: `ema += rate * (policy - ema)`."""
        self._release_kv_cache()
        self._policy.trainers["policy"].update_ema(name, rate)

    @Rpc("copying weights")
    @phase("copying weights")
    def reset_optimizer(self, weights_from: str | None) -> None:
        """Give the policy a new optimizer, and the weights of the copy `weights_from` if one is named."""
        self._release_kv_cache()
        self._policy.trainers["policy"].restart(weights_from)

    @Rpc(starting=True)
    def restore(self, folder: Path) -> None:
        """Load the weights and the optimizer state of a checkpoint."""
        self._release_kv_cache()
        self.checkpoints.read(folder)
