"""One device's work: a rank of the trainer, with a station's samplers and scorers beside it."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from rlctl.engine.common.trajectory import Completion, Floats, Key, Request, Trajectory
from rlctl.engine.losses.base import Loss, Update
from rlctl.engine.models import memory_estimate, shards
from rlctl.engine.models.language_model import Critic, LanguageModel
from rlctl.engine.profiling.phases import phase
from rlctl.engine.trainer.teachers import Line, Teachers
from rlctl.engine.trainer.trainer import Trainer
from rlctl.engine.trainer.weights import OneDevice, Sharded, Values, Weights
from rlctl.engine.workers.inference_worker import InferenceWorker, Loaded
from rlctl.run.checkpoints import WEIGHTS, Digest
from rlctl.run.plan import Plan
from rlctl.system.liveness import note_progress

Lines = Mapping[str, Sequence[Line]]


def open_worker(plan: Plan, role: str, rank: int, meeting_point: Path, lines: Lines) -> InferenceWorker:
    """`role` is `trainer`, or the name of a pool. `lines` go to the teachers on other devices."""
    if role != "trainer":
        return InferenceWorker(plan, rank, role)
    trains = plan.recipe.algorithm.trains
    return TrainWorker(plan, rank, meeting_point, lines) if trains else InferenceWorker(plan, rank)


class TrainWorker(InferenceWorker):
    def __init__(self, plan: Plan, rank: int, meeting_point: Path, lines: Lines | None = None) -> None:
        """Take the device, and meet the other ranks through a file: that needs no port."""
        super().__init__(plan, rank)
        self._ranks = self._recipe.resources.ranks
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._trainers: dict[str, Trainer] = {}
        self._recomputes = False
        near = [lambda method, *arguments: partial(getattr(self, method), *arguments)]
        far = {
            name: [*own[rank % len(own) :], *own[: rank % len(own)]] for name, own in (lines or {}).items()
        }
        everyone = dict.fromkeys([*self._names, "average"], near) | far
        self._teachers = Teachers(everyone, self._device.torch, plan.real_tokens)
        if self._ranks > 1:
            store = dist.FileStore(str(meeting_point), self._ranks)  # type: ignore[attr-defined]
            dist.init_process_group(self._device.collectives, store=store, rank=rank, world_size=self._ranks)
        elif memory_estimate.is_sharded(self._recipe) and not dist.is_initialized():
            alone = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(self._device.collectives, store=alone, rank=0, world_size=1)

    def _load_policy(self) -> Loaded:
        recipe = self._recipe
        self._weights = self._add_trainer("policy", policy := self._hollow(LanguageModel, recipe.lora))
        trainer = self._trainers["policy"]
        self._tiled = self._probe(policy, samples=recipe.generates and not recipe.rollout.is_server)
        self._adapt(policy)
        if self._samples:
            self._whole["policy"] = self._adapt(
                self._weights.for_sampler(lambda: self._hollow(LanguageModel))
            )
        if memory_estimate.holds_reference(recipe):
            self._load_reference()
        if "average" in (copies := memory_estimate.copies(recipe)):
            self._whole["average"] = self._placement.frozen(self._adapt(self._hollow(LanguageModel)))
            self._load(self._whole["average"])
        for name in copies:
            follower = self._whole.get(name, trainer.models.get(name))
            trainer.keep_copy(name, follower, on_host=memory_estimate.has_warmup_reference(recipe))
        if recipe.algorithm.models.critic:
            self._adapt(critic := self._hollow(Critic, recipe.lora))
            critic.add_value_head()
            self._add_trainer("critic", critic)
        return self._describe()

    def _add_trainer(self, name: str, model: LanguageModel) -> Weights:
        if "activations" in self._recipe.train.offload:
            model.drop_logits()
        weights = (Sharded if memory_estimate.is_sharded(self._recipe) else OneDevice)(
            model, self._placement, self._load
        )
        self._trainers[name] = Trainer(
            weights, self._device, self._recipe.train, self._tuning.micro_batch_tokens
        )
        return weights

    def _describe(self) -> Loaded:
        tuning, why_inexact = self._tuning, self._why_inexact
        lines = [
            self._path(),
            f"{self._ranks} x {self._device.name()}, {self._recipe.model.dtype}; micro-batches of "
            f"{tuning.micro_batch_tokens} tokens; gradient checkpointing "
            + ("on" if tuning.gradient_checkpointing else "off"),
        ]
        if rank := self._recipe.lora.rank:
            lines.append(f"LoRA of rank {rank}: {self._plan.model.shape.adapter:,} parameters are trained")
        if offloaded := self._recipe.train.offload:
            lines.append(f"kept in host memory: {', '.join(offloaded)}")
        if self._tiled:
            lines.append("matrix products here depend on the batch size, so slower fixed tiles are used")
            if self._recipe.rollout.true_on_policy is not True:
                why_inexact = (
                    why_inexact or "training would need them too; rollout.true_on_policy = true does that"
                )
        if self._recipe.algorithm.is_on_policy:
            lines.append(f"not exactly on-policy: {why_inexact}" if why_inexact else "exactly on-policy")
        if not self._weights.trained.separable_head:
            lines.append("the output layer cannot be run apart, so a micro-batch's logits are held whole")
        return Loaded(lines, exact=not why_inexact)

    def _adapt(self, model: LanguageModel) -> LanguageModel:
        """To what the probes found on the policy."""
        model.separable_head = self._weights.trained.separable_head
        for projection in model.projections:
            if projection.size in self._tiled:
                projection.tiled_in_sampling = True
                projection.tiled_in_training = self._recipe.rollout.true_on_policy is True
        return model

    @phase("loading")
    def _load_reference(self) -> None:
        self._load(reference := self._weights.frozen(self._hollow(LanguageModel)))
        self._trainers["policy"].add_model("reference", self._adapt(reference))

    def retune(self, tuning: memory_estimate.MemorySettings) -> None:
        super().retune(tuning)
        for trainer in self._trainers.values():
            trainer.token_budget = tuning.micro_batch_tokens
            if tuning.gradient_checkpointing and not self._recomputes:
                trainer.models["policy"].recompute_activations()
        self._recomputes |= tuning.gradient_checkpointing

    def _release(self) -> None:
        super()._release()
        self._weights.sampling(False)

    def sample(
        self,
        requests: dict[int, Request],
        cancelled: list[int],
        model: str = "policy",
        ended: Sequence[Key] = (),
    ) -> dict[int, Completion]:
        if requests and model == "policy":
            with phase("copying weights"):
                self._weights.sampling(True)
        return super().sample(requests, cancelled, model, ended)

    def step_aside(self) -> None:
        if self._placement.on_host:
            self._teachers.forget_heads()
        super().step_aside()

    def _plain_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._weights.plain(self._weights.masters)

    def score(self, trajectories: Sequence[Trajectory], model: str, temperature: float) -> list[Floats]:
        if model in self._plan.scorers:
            return super().score(trajectories, model, temperature)
        self._release()
        with phase("scoring"):
            if model in self._trainers:
                return self._trainers[model].score("policy", trajectories, temperature)
            trainer, adapter = self._trainers["policy"], self._weights.trained.adapter
            if (
                model not in trainer.models
                and adapter
                and not memory_estimate.has_warmup_reference(self._recipe)
            ):
                with adapter.off():
                    return trainer.score("policy", trajectories, temperature)
            if model not in trainer.models:  # a live edit has turned the KL term on
                self._load_reference()
            return trainer.score(model, trajectories, temperature)

    def train(
        self, trajectories: Sequence[Trajectory], loss: Loss, lr: float | None, model: str = "policy"
    ) -> Update:
        self._release()
        with phase("scoring" if lr is None else "training"):
            return self._trainers[model].train(trajectories, loss, lr, self._teachers)

    @phase("copying weights")
    def update_ema(self, name: str, share: float) -> None:
        self._release()
        self._trainers["policy"].update_ema(name, share)

    @phase("copying weights")
    def restart(self, name: str | None) -> None:
        self._release()
        self._trainers["policy"].restart(name)

    def _state(self) -> dict[str, Values]:
        """By kind of file. Those of a trained model other than the policy begin with its name."""
        return {
            kind if name == "policy" else f"{name}.{kind}": tensors
            for name, trainer in self._trainers.items()
            for kind, tensors in trainer.state().items()
        }

    def begin_save(self, folder: Path, full: bool) -> None:
        """A thread copies the state to the host, and writes it. The next update waits for the copy only."""
        live = {
            f"{kind}-{self._rank}.safetensors": shards.own_parts(tensors)
            for kind, tensors in self._state().items()
            if full or kind == WEIGHTS
        }
        copy = self._device.copier()

        @phase("saving")
        def copy_all() -> dict[str, dict[str, torch.Tensor]]:
            copies: dict[str, dict[str, torch.Tensor]] = {file: {} for file in live}
            for file, tensors in live.items():
                for name, tensor in tensors.items():
                    copies[file][name] = copy(tensor)
                    note_progress()
            return copies

        copied = self._writer.submit(copy_all)
        for trainer in self._trainers.values():
            trainer.readers = [copied]
        self._saving = self._writer.submit(
            lambda: {file: shards.write(folder / file, tensors) for file, tensors in copied.result().items()}
        )

    def saved(self) -> dict[str, Digest] | None:
        """None until the files are on the disk."""
        return self._saving.result() if self._saving.done() else None

    def restore(self, folder: Path) -> None:
        self._release()
        wait(self._trainers["policy"].readers)
        with phase("loading"):
            for kind, tensors in self._state().items():
                # A primed run of 0.1.0 stored no reference, and goes on with the starting model as that.
                if kind != "reference" or any(folder.glob("reference-*")):
                    shards.read(folder, kind, tensors)
            for trainer in self._trainers.values():
                trainer.publish()
