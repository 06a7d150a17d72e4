"""One device's work: a rank of the trainer, with a sampler beside it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from rlctl.engine import devices
from rlctl.engine.algorithms.verbs import Loss, Update
from rlctl.engine.kernels import rowwise
from rlctl.engine.models import sizing
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.samplers.padded import PaddedSampler
from rlctl.engine.samplers.paged import PagedSampler
from rlctl.engine.trainer.trainer import Trainer
from rlctl.engine.trainer.weights import OneDevice, Sharded, Weights
from rlctl.engine.trajectory import Floats, Reply, Request, Trajectory
from rlctl.errors import RlctlError
from rlctl.plan import Plan
from rlctl.recipe import Recipe

_SAMPLING_SLICE_SECONDS = 0.25  # how long finished replies, and new requests, may wait
_REMEDIES = {
    "loading": "Use more devices (resources.devices_per_node), or a smaller model.",
    "sampling": "Lower rollout.max_batch_size or rollout.max_response_tokens.",
    "training": "Lower train.micro_batch_tokens, or set train.gradient_checkpointing = true.",
}


@contextmanager
def _phase(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if devices.is_out_of_memory(error):
            raise RlctlError(name, f"out of memory ({str(error)[:200]})", _REMEDIES[name]) from error
        raise


class Worker:
    def __init__(self, plan: Plan, rank: int, meeting_point: Path) -> None:
        """Take the device, and meet the other ranks through a file: that needs no port."""
        self._plan, self._recipe = plan, Recipe.model_validate(plan.recipe)
        resources = self._recipe.resources
        self._ranks = resources.devices_per_node
        threads = plan.demand.cpus // self._ranks
        self._device = devices.open_device(resources.accelerator, threads, self._recipe.train.deterministic)
        if self._ranks > 1:
            store = dist.FileStore(str(meeting_point), self._ranks)  # type: ignore[attr-defined]
            dist.init_process_group(self._device.collectives, store=store, rank=rank, world_size=self._ranks)

    def tune(self) -> sizing.Tuning:
        return sizing.tune(self._plan, self._recipe, self._device.total_memory())

    def load_models(self, tuning: sizing.Tuning) -> list[str]:
        """Load the starting model. Returns lines for the log, on how it will be run."""
        plan, device, dtype = self._plan.model, self._device, self._recipe.model.dtype
        with _phase("loading"):
            policy = LanguageModel(plan, device, dtype)
            weights: Weights = (Sharded if self._ranks > 1 else OneDevice)(
                policy, device, getattr(torch, dtype)
            )
            self._trainer = Trainer(weights, device, self._recipe.train, tuning.micro_batch_tokens)
            if self._recipe.algorithm.kl_coef:
                self._trainer.models["reference"] = weights.frozen(LanguageModel(plan, device, dtype))
            separable, tiled = weights.whole.probe_head(), rowwise.tile_where_needed(weights.whole)
        for model in self._trainer.models.values():
            model.separable_head = separable
        if tuning.gradient_checkpointing:
            policy.recompute_activations()

        self._sampler: PagedSampler | PaddedSampler
        if plan.tuned:
            longest = self._plan.longest_prompt_tokens + self._recipe.rollout.max_response_tokens
            self._sampler = PagedSampler(weights.whole, plan, device, tuning, longest)
            kernels = "Triton attention and CUDA graphs" if policy.triton else "torch's attention"
            path = f"the tuned path (packed training, paged sampling, {kernels})"
        else:
            self._sampler = PaddedSampler(weights.whole, plan, device, tuning.batch_size)
            path = "the plain padded path"
        lines = [
            f"{plan.architecture} takes {path}: {plan.path_reason}",
            f"{self._ranks} x {device.name()}, {dtype}; micro-batches of "
            f"{tuning.micro_batch_tokens} tokens; gradient checkpointing "
            + ("on" if tuning.gradient_checkpointing else "off"),
        ]
        if tiled:
            lines.append(
                "matrix products here depend on the batch size, so the sampler uses slower fixed tiles"
            )
        if not separable:
            lines.append("the output layer cannot be run apart, so a micro-batch's logits are held whole")
        return lines

    def sample(self, requests: dict[int, Request], cancelled: list[int]) -> dict[int, Reply]:
        """Take in news, sample for a moment, and return the replies that ended."""
        self._sampler.add(requests)
        self._sampler.cancel(cancelled)
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + _SAMPLING_SLICE_SECONDS
        with _phase("sampling"):
            while self._sampler.busy and time.monotonic() < deadline:
                replies |= self._sampler.step()
        return replies

    def score(self, trajectories: Sequence[Trajectory], model: str, temperature: float) -> list[Floats]:
        self._sampler.release()
        with _phase("training"):
            return self._trainer.score(model, trajectories, temperature)

    def train(self, trajectories: Sequence[Trajectory], loss: Loss, lr: float) -> Update:
        self._sampler.release()
        with _phase("training"):
            return self._trainer.train(trajectories, loss, lr)

    def save(self, folder: Path) -> None:
        self._trainer.save(folder)

    def restore(self, folder: Path) -> None:
        self._sampler.release()
        with _phase("loading"):
            self._trainer.load(folder)

    def take_peak_memory(self) -> int:
        return self._device.take_peak_memory()
