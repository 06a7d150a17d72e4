"""One rank of the trainer: it computes log-probabilities, takes optimizer steps and holds its shards."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from rlctl.config.schema.sampling import Sampling
from rlctl.config.schema.train import Train
from rlctl.engine.common.trajectory import Floats, Key, Trajectory
from rlctl.engine.devices import Device
from rlctl.engine.losses.base import BALANCING_LOSS, Loss, Update
from rlctl.engine.models import shards
from rlctl.engine.models.batches import per_trajectory, split_by_tokens
from rlctl.engine.models.language_model import LanguageModel, TokenScores
from rlctl.engine.models.shards import Shard, local_shard
from rlctl.engine.parallel.context import WholeBatch, share_batch
from rlctl.engine.profiling.phases import phase
from rlctl.engine.trainer import offload
from rlctl.engine.trainer.adamw import AdamW
from rlctl.engine.trainer.teachers import Teachers
from rlctl.engine.trainer.weights import NamedShards, Weights
from rlctl.run.checkpoints import OPTIMIZER, WEIGHTS
from rlctl.run.events import Segment
from rlctl.system.liveness import note_progress

_CHUNK_TOKENS = 64  # Gated DeltaNet's backward pass takes a chunk's memory for even the shortest completion
_DUMMY = Trajectory(Key(0, "train", 0), [Segment("prompt", [0, 0]), Segment("model", [0])], "length")


class Trainer:
    def __init__(self, weights: Weights, device: Device, settings: Train, token_budget: int) -> None:
        self.models: dict[str, LanguageModel] = {"policy": weights.trained}
        self.token_budget = token_budget
        self._weights, self._device, self._settings = weights, device, settings
        self._copies: dict[str, dict[str, Shard]] = {}
        self._followers: dict[str, LanguageModel] = {}
        """The models whose weights are kept equal to the copy of the same name."""
        self.readers: list[Future[Any]] = []
        """Checkpoint threads that are copying the state, which must not change until they are done."""
        self._optimizer = AdamW(weights.masters, device.torch, settings)
        self._shard_group = weights.meshes.shard_group if weights.meshes else None
        self._context_group = weights.meshes.context_group if weights.meshes else None

    @torch.no_grad()
    def score(self, model: str, trajectories: Sequence[Trajectory], sampling: Sampling) -> list[Floats]:
        """Return the log-probabilities of each trajectory's sampled tokens under a named model."""
        logprobs = []
        for batch, is_real, _ in self._micro_batches(self._cut(trajectories)):
            scores = batch.score(self.models[model], sampling)
            if is_real:
                logprobs.append(scores.logprobs)
        return per_trajectory(logprobs, trajectories)

    @contextmanager
    def using_adapter(self, checkpoint: Path) -> Iterator[None]:
        """Give the policy the LoRA factors of a checkpoint for a while."""
        wait(self.readers)
        adapter = self._weights.trained.adapter
        assert adapter
        factors = adapter.parameters()
        current = [(rows, rows.clone()) for rows in shards.local_rows(factors).values()]
        try:
            shards.read(checkpoint, WEIGHTS, factors)
            yield
        finally:
            for rows, values in current:
                rows.copy_(values)

    def train(
        self,
        trajectories: Sequence[Trajectory],
        loss: Loss,
        lr: float | None,
        teachers: Teachers | None = None,
    ) -> Update:
        """Take one optimizer step on this rank's part of a mini-batch, and return this rank's loss sums.

        If `lr` is None, only the sums are computed. Ranks that share their micro-batches get the same part,
        and return the same results.
        """
        splits = self._cut(trajectories)
        teacher_outputs = None
        if teachers and loss.comparison:
            teacher_outputs = teachers.outputs(splits, loss.comparison, self._context_group)
        offloads = "activations" in self._settings.offload
        per_token: defaultdict[str, list[Tensor]] = defaultdict(list)
        sums: defaultdict[str, list[Tensor]] = defaultdict(list)
        loads: list[Tensor] = []
        for batch, is_real, is_last in self._micro_batches(splits):
            saving = offload.activations_on_host(self._device.torch) if offloads else nullcontext()
            with record_function("forward"), torch.set_grad_enabled(lr is not None), saving:
                teacher = next(teacher_outputs) if teacher_outputs and is_real else None
                scores = batch.score(self._weights.trained, loss.sampling, teacher)
                terms = self._terms(loss, scores, batch) if is_real else {"loss": scores.logprobs.sum() * 0}
            if lr is not None:
                with record_function("backward"):
                    objective = terms["loss"]
                    if BALANCING_LOSS in terms:
                        objective = objective + self._settings.load_balancing_coef * terms[BALANCING_LOSS]
                    self._weights.before_backward(is_last=is_last)
                    objective.backward()
            if is_real:
                for name, values in ({"logprobs": scores.logprobs} | scores.distillation).items():
                    per_token[name].append(values.detach())
                for name, term in terms.items():
                    sums[name].append(term.detach())
                if scores.routings:
                    loads.append(batch.expert_load(scores.routings))
        with record_function("optimizer"):
            grad_norm = 0.0 if lr is None else self._step(lr)
        arrays = {name: per_trajectory(values, trajectories) for name, values in per_token.items()}
        totals = {name: float(sum(term.item() for term in terms)) for name, terms in sums.items()}
        expert_load = torch.stack(loads).sum(0).cpu().numpy() if loads else None
        return Update(grad_norm, totals, arrays.pop("logprobs", []), arrays, expert_load)

    def _terms(self, loss: Loss, scores: TokenScores, batch: WholeBatch) -> dict[str, Tensor]:
        """Return a micro-batch's loss sums, and the load-balancing loss if the run has that."""
        terms = loss(scores.logprobs, scores.entropy, batch.arrays | scores.distillation)
        if not self._settings.load_balancing_coef or not scores.routings:
            return terms
        imbalance = batch.imbalance(scores.routings)
        return terms | {BALANCING_LOSS: (batch.arrays["weight"] * imbalance).sum()}

    def _step(self, lr: float) -> float:
        """Clip the gradient and update the weights, unless the gradient is not finite. Return its norm."""
        norm, max_norm = self._optimizer.gradient_norm(self._shard_group), self._settings.max_grad_norm
        if math.isfinite(norm):
            wait(self.readers)
            self._optimizer.step(lr, max_norm / (norm + 1e-6) if norm > max_norm else 1.0)
            with phase("copying weights"):
                self._weights.publish()
        self._optimizer.zero_grad()
        return norm

    def _cut(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        model = self._weights.trained
        shortest = _CHUNK_TOKENS if model.shape.is_recurrent else 0
        return split_by_tokens(
            trajectories, self.token_budget, packed=model.is_native, min_completion_tokens=shortest
        )

    def _micro_batches(self, splits: list[list[Trajectory]]) -> Iterator[tuple[WholeBatch, bool, bool]]:
        """Yield each micro-batch, whether it is real, and whether it is the last.

        Each pass is a collective, so a rank that has fewer micro-batches than another adds dummy ones.
        """
        packed = self._weights.trained.is_native
        count = torch.tensor(len(splits))
        if dist.is_initialized():
            dist.all_reduce(count, dist.ReduceOp.MAX)
        for index in range(int(count)):
            is_real = index < len(splits)
            members = splits[index] if is_real else [_DUMMY]
            batch = share_batch(members, self._device.torch, self._context_group, packed=packed)
            yield batch, is_real, index + 1 == int(count)
            note_progress()

    def keep_copy(self, name: str, model: LanguageModel | None, *, on_host: bool = False) -> None:
        """Keep a float32 copy of the current master weights. `model`, if given, follows the copy."""
        self._copies[name] = {}
        for key, master in self._weights.masters.items():
            shard = local_shard(master)
            rows = shard.rows.to("cpu" if on_host else shard.rows.device, torch.float32, copy=True)
            self._copies[name][key] = shard._replace(rows=rows)
        if model:
            self._followers[name] = model

    def add_model(self, name: str, model: LanguageModel) -> None:
        """Add a model that only scores. If a copy has the same name, the model follows that copy."""
        self.models[name] = model
        if name in self._copies:
            self._followers[name] = model
            self._weights.fill(model, self._copies[name])

    def update_ema(self, name: str, rate: float) -> None:
        """Update an EMA copy of the policy: `ema += rate * (policy - ema)`."""
        wait(self.readers)
        for key, master in self._weights.masters.items():
            rows = self._copies[name][key].rows
            rows.lerp_(local_shard(master).rows.to(rows.device, torch.float32), rate)
            note_progress()
        if name in self._followers:
            self._weights.fill(self._followers[name], self._copies[name])

    def restart(self, name: str | None) -> None:
        """Reset the optimizer, and if a copy is named, reset the weights to that copy."""
        wait(self.readers)
        if name:
            for key, copy in self._copies[name].items():
                local_shard(self._weights.masters[key]).rows.copy_(copy.rows)
        self._optimizer.reset()
        self._weights.publish()

    def publish(self) -> None:
        """Bring every model up to date with the master weights and the copies."""
        self._weights.publish()
        for name, model in self._followers.items():
            self._weights.fill(model, self._copies[name])

    def state(self) -> dict[str, NamedShards]:
        """Return the live tensors, by the kind of checkpoint file that holds them."""
        return {WEIGHTS: self._weights.masters, OPTIMIZER: self._optimizer.state, **self._copies}
