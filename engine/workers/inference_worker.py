"""One device's whole models, which sample, teach and give rewards. A trainer's worker is a station too."""

import hashlib
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from rlctl.config.schema.lora import Lora
from rlctl.engine import devices
from rlctl.engine.common.trajectory import Completion, Floats, Key, Request, Trajectory
from rlctl.engine.inference.fallback_sampler import FallbackSampler
from rlctl.engine.inference.native.sampler import NativeSampler
from rlctl.engine.inference.weight_buckets import Bucket, Outbox, unpack
from rlctl.engine.kernels import matmul
from rlctl.engine.models import exactness, memory_estimate, shards
from rlctl.engine.models.batches import collate, cut, per_trajectory
from rlctl.engine.models.chunks import in_chunks
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.teacher_outputs import LmHead, teacher_logprobs
from rlctl.engine.models.tiling import sizes_to_tile
from rlctl.engine.models.weight_source import WeightSource, starting_overlays
from rlctl.engine.profiling.phases import phase
from rlctl.engine.profiling.trace import Stretch, Trace
from rlctl.engine.rewards import models as reward_models
from rlctl.engine.trainer import offload
from rlctl.engine.trainer.placement import Placement
from rlctl.rewards.model import ModelReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput
from rlctl.run.events import Segment
from rlctl.run.plan import Plan
from rlctl.system.liveness import note_progress

M = TypeVar("M", bound=LanguageModel)
_SAMPLING_SLICE_SECONDS = 0.25  # how long finished replies, and new requests, may wait
_EPISODE_SLICE_SECONDS = 0.1  # an episode waits so twice a turn
_PROBE_TOKENS = 8


class Loaded(NamedTuple):
    lines: list[str]
    """For the log."""
    exact: bool


class InferenceWorker:
    def __init__(self, plan: Plan, rank: int, pool: str | None = None) -> None:
        """It holds the model of one of the recipe's pools; or the policy, and the scorers that have none."""
        self._plan, self._recipe, self._rank = plan, plan.recipe, rank
        recipe = self._recipe
        beside = [name for name in recipe.scorers if name not in recipe.pools]
        self._names = [pool] if pool else ["policy", *beside]
        self._samples, self._resized = bool(pool) or recipe.is_colocated, set[str]()
        self._why_inexact = exactness.why_not_exact(plan, recipe)
        fastest = self._why_inexact and not exactness.obstacle(plan.model, recipe)
        threads = plan.demand.each.cpus // recipe.workers_per_node
        self._device = devices.open_device(
            recipe.resources.accelerator, threads, recipe.is_deterministic, exact=not fastest
        )
        self._dtype: torch.dtype = getattr(torch, recipe.model.dtype)
        self._placement = Placement(
            self._device.torch,
            self._dtype,
            getattr(torch, recipe.train.master_dtype),
            on_host="parameters" in recipe.train.offload,
        )
        self._whole: dict[str, LanguageModel] = {}
        self._parked = False
        """Whether those are in host memory, while a server has the device."""
        self._graders: dict[str, RewardFunction] = {}
        self._outbox = Outbox(recipe.rollout.bucket_mib * 2**20)
        self._samplers: dict[str, NativeSampler | FallbackSampler] = {}

    def tune(self) -> memory_estimate.MemorySettings:
        return memory_estimate.tune(self._plan, self._recipe, self._device.total_memory())

    def load_models(self, tuning: memory_estimate.MemorySettings, start: Path | None = None) -> Loaded:
        """The policy is the starting model, with the weights in `start` if given."""
        self._start, self._tuning, lines, exact = start, tuning, list[str](), False
        with phase("loading"):
            for name in self._names:
                if name == "policy":
                    lines[:], exact = self._load_policy()
                elif isinstance(reward := self._recipe.scorers[name], ModelReward):
                    model = self._plan.scorers[name]
                    self._graders[name] = reward_models.load(reward, model, self._device.torch, self._dtype)
                else:
                    self._load_teacher(name)
                note_progress()
        self.retune(tuning)
        return Loaded(lines, exact)

    def _load_policy(self) -> Loaded:
        """If others sample, nothing is loaded: `policy_weights` then reads from the files."""
        if self._samples:
            self._whole["policy"] = self._placement.frozen(self._hollow(LanguageModel))
            self._load(self._whole["policy"])
            self._probe(self._whole["policy"])
        lines = [self._path(), f"{self._recipe.resources.ranks} x {self._device.name()}"]
        return Loaded([] if self._recipe.rollout.is_server else lines, exact=False)

    def _path(self) -> str:
        plan, recipe = self._plan.model, self._recipe
        paged = recipe.generates and not recipe.rollout.is_server
        triton = devices.runs_triton(self._device.accelerator, recipe.model.dtype, plan.shape.head_dim)
        kernels = "Triton kernels" + " and CUDA graphs" * paged if triton else "torch's kernels"
        tuned = f"the tuned path (packed training, {'paged sampling, ' * paged}{kernels})"
        path = tuned if plan.is_native else "the plain padded path"
        return f"{plan.architecture} takes {path}: {plan.path_reason}"

    @cached_property
    def _origin(self) -> WeightSource:
        return WeightSource(self._plan.model, starting_overlays(self._plan, self._start))

    def _hollow(self, kind: type[M], lora: Lora | None = None) -> M:
        dtype = self._recipe.model.dtype
        return kind(self._plan.model, self._device, dtype, exact=not self._why_inexact, lora=lora)

    def _load(self, model: LanguageModel) -> None:
        """With the policy's starting weights."""
        self._origin.fill(model.plain_parameters(), model.plain_buffers())
        for parameter, values in model.initial(self._recipe.seed):
            shards.put(parameter, values)

    def _load_teacher(self, name: str) -> None:
        """On a CPU, exactness would only slow its scoring down."""
        exact = not self._why_inexact and self._device.accelerator != "cpu"
        plan, dtype = self._plan.scorers[name], self._recipe.model.dtype
        model = self._whole[name] = self._placement.frozen(
            LanguageModel(plan, self._device, dtype, exact=exact)
        )
        WeightSource(plan).fill(model.plain_parameters(), model.plain_buffers())
        self._probe(model, samples=not self._recipe.algorithm.is_on_policy)
        model.real_tokens = self._plan.real_tokens

    @torch.no_grad()
    def _probe(self, model: LanguageModel, *, samples: bool = True) -> set[matmul.Size]:
        """A reply must not depend on its batch in any case, unless the fastest GPU kernels were asked for.
        Returns the sizes of the products that need tiles for that."""
        if not model.is_native:
            model.probe_head(_PROBE_TOKENS)
        probed = model.projections if samples and not (model.triton and self._why_inexact) else []
        tiled = sizes_to_tile(probed, torch.empty(0, dtype=self._dtype, device=self._device.torch))
        for projection in model.projections:
            projection.tiled_in_sampling = projection.size in tiled
        return tiled

    def _model(self, name: str) -> LanguageModel:
        self._unpark()
        return self._whole[name]

    def _unpark(self) -> None:
        for model in self._whole.values() if self._parked else ():
            offload.move(model, self._device.torch)
            model.lay_out()
        self._parked = False

    def retune(self, tuning: memory_estimate.MemorySettings) -> None:
        if tuning.batch_size != self._tuning.batch_size:
            self._resized = set(self._samplers)
        self._tuning = tuning
        self._outbox.most_bytes = (tuning.bucket_mib or self._recipe.rollout.bucket_mib) * 2**20
        self._drop_resized()

    def _drop_resized(self) -> None:
        """One that works ahead of the trainers first ends the replies that it has."""
        busy = {name for name, one in self._samplers.items() if one.busy}
        self._samplers = {
            name: one for name, one in self._samplers.items() if name not in self._resized - busy
        }
        self._resized &= busy

    def _sampler(self, name: str) -> NativeSampler | FallbackSampler:
        if name not in self._samplers:
            plan, model = self._plan.scorers.get(name, self._plan.model), self._model(name)
            longest = self._plan.longest_prompt_tokens + self._recipe.rollout.max_response_tokens
            at_once = 1 if name == "policy" else sum(one.startswith("teacher.") for one in self._names)
            held = (
                memory_estimate.max_completions(self._plan) if self._recipe.tool else self._tuning.batch_size
            )
            self._samplers[name] = (
                NativeSampler(model, plan, self._device, self._tuning, longest, held, 1 / at_once)
                if plan.is_native
                else FallbackSampler(model, plan, self._device, self._tuning.batch_size)
            )
        return self._samplers[name]

    def _release(self) -> None:
        """Give back the memory of the samplers' caches."""
        for sampler in self._samplers.values():
            sampler.release()

    def sample(
        self,
        requests: dict[int, Request],
        cancelled: list[int],
        model: str = "policy",
        ended: Sequence[Key] = (),
    ) -> dict[int, Completion]:
        """Take in news, sample for a moment, and return the replies that ended."""
        replies: dict[int, Completion] = {}
        deadline = time.monotonic() + (
            _EPISODE_SLICE_SECONDS if self._recipe.tool else _SAMPLING_SLICE_SECONDS
        )
        with phase("sampling"):
            self._drop_resized()
            sampler = self._sampler(model)
            for idle in (one for one in self._samplers.values() if one is not sampler and not one.busy):
                idle.release()
            sampler.cancel((), ended)
            sampler.add(requests)
            sampler.cancel(cancelled)
            while sampler.busy and time.monotonic() < deadline:
                replies |= sampler.step()
        return replies

    def _states(self, trajectories: Sequence[Trajectory], name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """A micro-batch at a time, with the tokens that they predict."""
        model, last = self._model(name), self._plan.scorers.get(name, self._plan.model).shape.vocabulary - 1

        def as_read(
            one: Trajectory,
        ) -> Trajectory:  # the student may have more logits than its teacher has rows
            rest = [
                Segment(part.role, [min(token, last) for token in part.tokens]) for part in one.segments[1:]
            ]
            segments = [Segment("prompt", one.teacher_prompt or one.prompt), *rest]
            return replace(one, segments=segments, arrays={})

        self._release()
        start = 0
        for part in cut(
            [*map(as_read, trajectories)], self._tuning.micro_batch_tokens, packed=model.is_native
        ):
            own = trajectories[start : (start := start + len(part))]
            tokens = [
                token for one in own for each in one.segments if each.role == "model" for token in each.tokens
            ]
            batch = collate(part, self._device.torch, packed=model.is_native)
            yield model.states(batch), batch.targets.new_tensor(tokens)
            note_progress()

    @phase("scoring")
    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory], model: str, temperature: float) -> list[Floats]:
        """A teacher's log-probabilities for the sampled tokens."""
        head, rows, real = self._model(model).head(), self._whole[model].chunk_rows, self._plan.real_tokens

        def of_batch(states: Tensor, tokens: Tensor) -> Tensor:
            targets = tokens.split(rows)

            def of_chunk(number: int, chunk: Tensor) -> tuple[Tensor]:
                return (teacher_logprobs(head.logits(chunk, real), targets[number], temperature),)

            return in_chunks(of_chunk, states, [*map(len, targets)], ())[0]

        logprobs = [of_batch(*batch) for batch in self._states(trajectories, model)]
        return per_trajectory(logprobs, trajectories)

    @torch.no_grad()
    def states(self, trajectories: Sequence[Trajectory], model: str) -> Tensor:
        """What a teacher's output layer gets for each sampled token."""
        with phase("scoring"):
            return torch.cat([states for states, _ in self._states(trajectories, model)]).to(self._handover)

    @phase("scoring")
    def head(self, model: str) -> LmHead:
        return self._model(model).head().to(self._handover)

    @property
    def _handover(self) -> torch.device:
        return self._device.torch if "policy" in self._names else torch.device("cpu")

    def grade(self, name: str, case: RewardInput) -> RewardOutput:
        with phase("rewarding"):
            return self._graders[name](case)

    @phase("copying weights")
    def fingerprint(self, model: str) -> str:
        """Of all that a model's samples depend on, down to each bit of its weights. For the policy, all
        ranks must ask together."""
        plan = self._plan.scorers.get(model, self._plan.model)
        digest = hashlib.sha256(
            Path(plan.folder, "config.json").read_bytes() + repr(plan.stop_tokens).encode()
        )
        if model == "policy":
            digest.update(self._recipe.rollout.engine.encode())
        named = (
            self.policy_weights(stored=False) if model == "policy" else self._whole[model].named_parameters()
        )
        for _, parameter in named:
            data = parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
            digest.update(zlib.crc32(data).to_bytes(4))
            note_progress()
        return digest.hexdigest()

    def step_aside(self) -> None:
        """Leave the device to a server, until the next call that needs it."""
        self._release()
        if self._placement.on_host and not self._parked and "policy" not in self._whole:
            self._samplers, self._parked = {}, True  # their graphs hold the weights' addresses
            for model in self._whole.values():
                offload.move(model, torch.device("cpu"))
        self._device.free_memory()

    def policy_weights(self, *, stored: bool) -> Iterator[tuple[str, Tensor]]:
        """Each parameter, whole and in the compute dtype. All ranks must go through them together. They are
        named and laid out as in transformers' modules, or if `stored`, as in the starting model's files. The
        buffers that those files hold then follow, in float32."""
        plain = self._plain_weights()
        return self._origin.stored.as_stored(plain) if stored else plain

    def _plain_weights(self) -> Iterator[tuple[str, Tensor]]:
        if "policy" not in self._whole:
            return ((name, one.to(self._dtype)) for name, one in self._origin.parameters())
        return ((name, one.detach()) for name, one in self._whole["policy"].hf.named_parameters())

    def pack(self, number: int, writers: list[int], folder: Path | None) -> Bucket | None:
        """The policy's weights for the samplers, a bucket a call, from number 0. None after the last."""
        with phase("weight sync"):
            if number == 0:
                self._outbox.begin(self.policy_weights(stored=self._recipe.rollout.is_server))
            return self._outbox.pack(folder, writes=self._rank in writers)

    @phase("weight sync")
    def take(self, bucket: Bucket) -> None:
        self._release()
        unpack(bucket, dict(self._whole["policy"].hf.named_parameters()))

    def take_peak_memory(self) -> int:
        return self._device.take_peak_memory()

    def begin_trace(self) -> None:
        self._trace = Trace(self._device)

    def end_trace(self, folder: Path, step: int, phases: list[Stretch]) -> Path:
        self._trace.save(path := folder / f"step-{step}-trainer-{self._rank}.json.gz", phases)
        del self._trace
        return path
