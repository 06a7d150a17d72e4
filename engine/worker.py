"""One device's work: a rank of the trainer, with a sampler beside it."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from rlctl.checkpoints import WEIGHTS, Digest
from rlctl.engine import devices
from rlctl.engine.algorithms.verbs import Loss, Update
from rlctl.engine.faults import REMEDIES, OutOfMemory
from rlctl.engine.kernels import products
from rlctl.engine.models import exactness, sizing
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.samplers.padded import PaddedSampler
from rlctl.engine.samplers.paged import PagedSampler
from rlctl.engine.trace import Stretch, Trace
from rlctl.engine.trainer import shards
from rlctl.engine.trainer.trainer import Trainer
from rlctl.engine.trainer.weights import OneDevice, Sharded, Weights
from rlctl.engine.trajectory import Floats, Reply, Request, Trajectory
from rlctl.plan import Plan
from rlctl.recipe import Recipe

_SAMPLING_SLICE_SECONDS = 0.25  # how long finished replies, and new requests, may wait


@contextmanager
def _phase(name: str) -> Iterator[None]:
    try:
        with torch.profiler.record_function(name):
            yield
    except Exception as error:
        if devices.is_out_of_memory(error):
            raise OutOfMemory(name, f"out of memory ({str(error)[:200]})", REMEDIES[name]) from error
        raise


class Loaded(NamedTuple):
    lines: list[str]
    """For the log."""
    exact: bool


class Worker:
    def __init__(self, plan: Plan, rank: int, meeting_point: Path) -> None:
        """Take the device, and meet the other ranks through a file: that needs no port."""
        self._plan, self._recipe = plan, Recipe.model_validate(plan.recipe)
        resources = self._recipe.resources
        self._rank, self._ranks = rank, resources.ranks
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        threads = plan.demand.each.cpus // resources.devices_per_node
        self._why_inexact = exactness.why_off(plan, self._recipe)
        fastest = self._why_inexact and not exactness.obstacle(plan.model, self._recipe)
        self._device = devices.open_device(
            resources.accelerator, threads, self._recipe.train.deterministic, exact=not fastest
        )
        if self._ranks > 1:
            store = dist.FileStore(str(meeting_point), self._ranks)  # type: ignore[attr-defined]
            dist.init_process_group(self._device.collectives, store=store, rank=rank, world_size=self._ranks)

    def tune(self) -> sizing.Tuning:
        return sizing.tune(self._plan, self._recipe, self._device.total_memory())

    def load_models(self, tuning: sizing.Tuning, start: Path | None = None) -> Loaded:
        """Load the starting model, with the weights in `start` if given."""
        plan, device, dtype = self._plan.model, self._device, self._recipe.model.dtype
        self._start = start
        with _phase("loading"):
            policy = self._starting_model()
            self._weights: Weights = (Sharded if self._ranks > 1 else OneDevice)(
                policy, device, getattr(torch, dtype)
            )
            self._trainer = Trainer(self._weights, device, self._recipe.train, tuning.micro_batch_tokens)
            whole = self._weights.whole
            whole.probe_head()
            # A reply must not depend on its batch in any case, unless the fastest GPU kernels were asked for.
            probed = [] if whole.triton and self._why_inexact else whole.projections
            self._tiled = products.batch_dependent(probed, next(whole.parameters()))
            self._adapt(whole)
            self._adapt(policy)
            if self._recipe.algorithm.kl_coef:
                self._load_reference()
        self._tuning: sizing.Tuning | None = None
        self.retune(tuning)

        kernels = "Triton kernels and CUDA graphs" if policy.triton else "torch's kernels"
        path = (
            f"the tuned path (packed training, paged sampling, {kernels})"
            if plan.tuned
            else "the plain padded path"
        )
        lines = [
            f"{plan.architecture} takes {path}: {plan.path_reason}",
            f"{self._ranks} x {device.name()}, {dtype}; micro-batches of "
            f"{tuning.micro_batch_tokens} tokens; gradient checkpointing "
            + ("on" if tuning.gradient_checkpointing else "off"),
        ]
        why_inexact = self._why_inexact
        if self._tiled:
            lines.append("matrix products here depend on the batch size, so slower fixed tiles are used")
            if self._recipe.rollout.true_on_policy is not True:
                why_inexact = (
                    why_inexact or "training would need them too; rollout.true_on_policy = true does that"
                )
        lines.append(f"not exactly on-policy: {why_inexact}" if why_inexact else "exactly on-policy")
        if not whole.separable_head:
            lines.append("the output layer cannot be run apart, so a micro-batch's logits are held whole")
        return Loaded(lines, exact=not why_inexact)

    def _starting_model(self) -> LanguageModel:
        model = LanguageModel(
            self._plan.model, self._device, self._recipe.model.dtype, exact=not self._why_inexact
        )
        if self._start:
            shards.read(self._start, WEIGHTS, dict(model.hf.named_parameters()))
        return model

    def _adapt(self, model: LanguageModel) -> LanguageModel:
        """To what the probes found on the sampler's model."""
        model.separable_head = self._weights.whole.separable_head
        for projection in model.projections:
            if projection.size in self._tiled:
                projection.tiled_in_sampling = True
                projection.tiled_in_training = self._recipe.rollout.true_on_policy is True
        return model

    def _load_reference(self) -> None:
        self._trainer.models["reference"] = self._adapt(self._weights.frozen(self._starting_model()))

    def retune(self, tuning: sizing.Tuning) -> None:
        before, self._tuning = self._tuning, tuning
        self._trainer.token_budget = tuning.micro_batch_tokens
        if tuning.gradient_checkpointing and not (before and before.gradient_checkpointing):
            self._weights.trained.recompute_activations()
        if before and before.batch_size == tuning.batch_size:
            return
        plan, model = self._plan.model, self._weights.whole
        longest = self._plan.longest_prompt_tokens + self._recipe.rollout.max_response_tokens
        self._sampler: PagedSampler | PaddedSampler = (
            PagedSampler(model, plan, self._device, tuning, longest)
            if plan.tuned
            else PaddedSampler(model, plan, self._device, tuning.batch_size)
        )

    def sample(self, requests: dict[int, Request], cancelled: list[int]) -> dict[int, Reply]:
        """Take in news, sample for a moment, and return the replies that ended."""
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + _SAMPLING_SLICE_SECONDS
        with _phase("sampling"):
            self._sampler.add(requests)
            self._sampler.cancel(cancelled)
            while self._sampler.busy and time.monotonic() < deadline:
                replies |= self._sampler.step()
        return replies

    def score(self, trajectories: Sequence[Trajectory], model: str, temperature: float) -> list[Floats]:
        self._sampler.release()
        with _phase("training"):
            if model not in self._trainer.models:  # a live edit has turned the KL term on
                self._load_reference()
            return self._trainer.score(model, trajectories, temperature)

    def train(self, trajectories: Sequence[Trajectory], loss: Loss, lr: float) -> Update:
        self._sampler.release()
        with _phase("training"):
            return self._trainer.train(trajectories, loss, lr)

    def begin_save(self, folder: Path, full: bool) -> None:
        """A thread copies the state to the host, and writes it. The next update waits for the copy only."""
        live = {
            f"{kind}-{self._rank}.safetensors": shards.own_parts(tensors)
            for kind, tensors in self._trainer.state().items()
            if full or kind == WEIGHTS
        }
        copy = self._device.copier()

        @_phase("saving")
        def copy_all() -> dict[str, dict[str, torch.Tensor]]:
            return {
                file: {name: copy(one) for name, one in tensors.items()} for file, tensors in live.items()
            }

        self._trainer.readers = [copied := self._writer.submit(copy_all)]
        self._saving = self._writer.submit(
            lambda: {file: shards.write(folder / file, tensors) for file, tensors in copied.result().items()}
        )

    def saved(self) -> dict[str, Digest] | None:
        """None until the files are on the disk."""
        return self._saving.result() if self._saving.done() else None

    def restore(self, folder: Path) -> None:
        self._sampler.release()
        with _phase("loading"):
            self._trainer.load(folder)

    def take_peak_memory(self) -> int:
        return self._device.take_peak_memory()

    def begin_trace(self) -> None:
        self._trace = Trace(self._device)

    def end_trace(self, folder: Path, step: int, phases: list[Stretch]) -> Path:
        self._trace.save(path := folder / f"step-{step}-trainer-{self._rank}.json.gz", phases)
        del self._trace
        return path
