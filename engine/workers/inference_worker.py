"""The worker that generates, and runs teachers and reward models, on one device."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import torch

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Completion, Floats, Key, Request, Trajectory
from rlctl.engine.inference.weight_buckets import Bucket, BucketReader
from rlctl.engine.models.auto_settings import choose_memory_settings
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.models.weight_source import WeightSource
from rlctl.engine.profiling.phases import phase
from rlctl.engine.workers.interface import LoadReport, NativeWorker, RolloutWorker
from rlctl.engine.workers.parts.generator import Generator
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.engine.workers.parts.policy import Policy
from rlctl.engine.workers.parts.profiler import Profiler
from rlctl.engine.workers.parts.reward_models import RewardModels
from rlctl.engine.workers.parts.teacher_scorer import TeacherScorer
from rlctl.engine.workers.parts.weight_sender import WeightSender
from rlctl.rewards.model import ModelReward
from rlctl.system.liveness import note_progress

_SAMPLING_SLICE_SECONDS = 0.25  # how long finished completions, and new requests, may wait
_EPISODE_SLICE_SECONDS = 0.03  # shorter, since an episode waits twice in each turn


class InferenceWorker(RolloutWorker, NativeWorker):
    def __init__(self, loader: ModelLoader, policy: Policy, rank: int, pool: str | None = None) -> None:
        """A worker of a pool holds that pool's model. Any other holds the policy, and the teachers and
        reward models that have no pool."""
        self._loader, self._policy = loader, policy
        self._plan, self._recipe, self._models = loader.plan, loader.recipe, loader.models
        colocated = [name for name in self._recipe.scorers if name not in self._recipe.pools]
        self.model_names = [pool] if pool else ["policy", *colocated]
        self.generator = Generator(loader, policy, self.model_names)
        self.teachers = TeacherScorer(loader, self.generator, to_host="policy" not in self.model_names)
        self.reward_models = RewardModels(loader)
        self.sender = WeightSender(loader, policy, rank)
        self._bucket_reader = BucketReader(loader.device.torch)
        self.parts = self.teachers, self.reward_models, self.sender, Profiler(loader.device, rank)

    def tune(self) -> MemorySettings:
        return choose_memory_settings(self._plan, self._recipe, self._loader.device.total_memory())

    def load_models(self, settings: MemorySettings, start: Path | None = None) -> LoadReport:
        self._loader.start = start
        report = LoadReport([], exact=False)
        with phase("loading"):
            for name in self.model_names:
                if name == "policy":
                    report = self._policy.load(settings)
                elif isinstance(reward := self._recipe.scorers[name], ModelReward):
                    self.reward_models.load(name, reward)
                else:
                    self.teachers.load(name)
                note_progress()
        self.set_memory_settings(settings)
        return report

    def set_memory_settings(self, settings: MemorySettings) -> None:
        for part in (self.sender, self.teachers, self.generator):
            part.configure(settings.for_one_rank(self._recipe.train.context_parallel))
        self._policy.configure(settings)

    @phase("sampling")
    def sample(
        self,
        requests: dict[int, Request],
        cancelled: list[int],
        model: str = "policy",
        ended: Sequence[Key] = (),
        interrupt: bool = False,
    ) -> dict[int, Completion]:
        is_interactive = self._recipe.plays_episodes or self._plan.serving
        seconds = _EPISODE_SLICE_SECONDS if is_interactive else _SAMPLING_SLICE_SECONDS
        return self.generator.generate(model, requests, cancelled, ended, seconds, interrupt)

    def score(self, trajectories: Sequence[Trajectory], model: str, sampling: Sampling) -> list[Floats]:
        return self.teachers.logprobs(trajectories, model, sampling.temperature)

    @phase("copying weights")
    def fingerprint(self, model: str) -> str:
        """Hash the model's configuration, its stop tokens and every bit of its weights."""
        info = self._loader.model_info(model)
        config = Path(info.folder, "config.json").read_bytes()
        digest = hashlib.sha256(config + repr(info.stop_tokens).encode())
        tensors: Iterable[tuple[str, torch.Tensor]]
        if model == "policy":
            digest.update(self._recipe.rollout.engine.encode())
            tensors = self._policy.parameters()
            if weights := self._loader.quantised_weights.items():
                digest.update(self._recipe.lora.model_dump_json().encode())  # the factors are not merged
                tensors = chain(
                    tensors, *(((name, weight.codes), (name, weight.absmax)) for name, weight in weights)
                )
        elif self._loader.replica(model).is_split:
            tensors = (
                (name, weight.to(self._loader.dtype)) for name, weight in WeightSource(info).parameters()
            )
        else:
            tensors = self._models.loaded[model].hf.named_parameters()
        checksums = []
        for name, tensor in tensors:
            data = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
            checksums.append((name, zlib.crc32(data)))
            note_progress()
        digest.update(repr(sorted(checksums)).encode())  # a split model's tensors come in another order
        return digest.hexdigest()

    @phase("weight sync")
    def load_bucket(self, bucket: Bucket) -> None:
        self.generator.release()
        self._bucket_reader.unpack(bucket, dict(self._models.loaded["policy"].hf.named_parameters()))

    def release_device(self) -> None:
        self.generator.release()
        models = self._models
        if self._loader.placement.on_host and not models.is_offloaded and "policy" not in models.loaded:
            self.generator.drop_samplers()  # their CUDA graphs hold the weights' addresses
            models.offload()
        self._loader.device.free_memory()
