"""One rank of the trainer: it scores, takes optimizer steps, and holds its share of the state."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from rlctl.config.schema.train import Train
from rlctl.engine.common.trajectory import Floats, Key, Trajectory
from rlctl.engine.devices import Device
from rlctl.engine.losses.base import Loss, Update
from rlctl.engine.models.batches import MicroBatch, collate, cut, per_trajectory
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.shards import Share, share
from rlctl.engine.profiling.phases import phase
from rlctl.engine.trainer import offload
from rlctl.engine.trainer.adamw import AdamW
from rlctl.engine.trainer.teachers import Teachers
from rlctl.engine.trainer.weights import Values, Weights
from rlctl.run.checkpoints import OPTIMIZER, WEIGHTS
from rlctl.run.events import Segment
from rlctl.system.liveness import note_progress

_FILLER = Trajectory(Key(0, "train", 0), [Segment("prompt", [0, 0]), Segment("model", [0])], "length")


class Trainer:
    def __init__(self, weights: Weights, device: Device, settings: Train, token_budget: int) -> None:
        self.models: dict[str, LanguageModel] = {"policy": weights.trained}
        self._weights, self._device, self.token_budget = weights, device, token_budget
        self._max_norm, self._offloads = settings.max_grad_norm, "activations" in settings.offload
        self._copies: dict[str, dict[str, Share]] = {}
        self._followers: dict[str, LanguageModel] = {}
        self.readers: list[Future[Any]] = []
        """Threads that are copying the state, which must not change until they are done."""
        self._optimizer = AdamW(weights.masters, device.torch, settings)

    @torch.no_grad()
    def score(self, model: str, trajectories: Sequence[Trajectory], temperature: float) -> list[Floats]:
        """The log-probabilities of each trajectory's sampled tokens under a named model."""
        logprobs = []
        for batch, real in self._micro_batches(self._cut(trajectories)):
            scores, _ = self.models[model](batch, temperature)
            if real:
                logprobs.append(scores)
        return per_trajectory(logprobs, trajectories)

    def train(
        self,
        trajectories: Sequence[Trajectory],
        loss: Loss,
        lr: float | None,
        teachers: Teachers | None = None,
    ) -> Update:
        """One optimizer step on this rank's share of a mini-batch; with no `lr`, only the loss's sums. The
        sums are this rank's too."""
        parts = self._cut(trajectories)
        lessons = teachers.lessons(parts, loss.comparison) if teachers and loss.comparison else None
        found: defaultdict[str, list[Tensor]] = defaultdict(list)
        sums: defaultdict[str, list[Tensor]] = defaultdict(list)
        for batch, real in self._micro_batches(parts):
            keeping = offload.activations_on_host(self._device.torch) if self._offloads else nullcontext()
            with record_function("forward"), torch.set_grad_enabled(lr is not None), keeping:
                lesson = [next(lessons)] if lessons and real else []
                scores, entropy, *compared = self._weights.trained(batch, loss.temperature, *lesson)
                taught = dict(zip(("divergence", "teacher_logprob"), compared, strict=False))
                terms = loss(scores, entropy, batch.arrays | taught) if real else {"loss": scores.sum() * 0}
            if lr is not None:
                with record_function("backward"):
                    terms["loss"].backward()
            if real:
                for name, values in ({"logprobs": scores} | taught).items():
                    found[name].append(values.detach())
                for name, term in terms.items():
                    sums[name].append(term.detach())
        with record_function("optimizer"):
            grad_norm = 0.0 if lr is None else self._step(lr)
        arrays = {name: per_trajectory(values, trajectories) for name, values in found.items()}
        totals = {name: float(sum(one.item() for one in terms)) for name, terms in sums.items()}
        return Update(grad_norm, totals, arrays.pop("logprobs", []), arrays)

    def _step(self, lr: float) -> float:
        if math.isfinite(size := self._optimizer.gradient_norm()):
            wait(self.readers)
            self._optimizer.step(lr, self._max_norm / (size + 1e-6) if size > self._max_norm else 1.0)
            with phase("copying weights"):
                self._weights.publish()
        self._optimizer.drop_gradients()
        return size

    def _cut(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        return cut(trajectories, self.token_budget, packed=self._weights.trained.is_native)

    def _micro_batches(self, parts: list[list[Trajectory]]) -> Iterator[tuple[MicroBatch, bool]]:
        """Each pass is a collective, so a rank with less to do makes up the number with fillers."""
        packed = self._weights.trained.is_native
        count = torch.tensor(len(parts))
        if dist.is_initialized():
            dist.all_reduce(count, dist.ReduceOp.MAX)
        for index in range(int(count)):
            real = index < len(parts)
            yield collate(parts[index] if real else [_FILLER], self._device.torch, packed=packed), real
            note_progress()

    def keep_copy(self, name: str, model: LanguageModel | None, *, on_host: bool = False) -> None:
        """Of the masters as they are now, in float32. A model that is given follows the copy."""
        self._copies[name] = {}
        for key, master in self._weights.masters.items():
            own = share(master)
            rows = own.rows.to("cpu" if on_host else own.rows.device, torch.float32, copy=True)
            self._copies[name][key] = own._replace(rows=rows)
        self._followers |= {name: model} if model else {}

    def add_model(self, name: str, model: LanguageModel) -> None:
        """Add a model that only scores. If a copy has the same name, the model follows that copy."""
        self.models[name] = model
        if name in self._copies:
            self._followers[name] = model
            self._weights.fill(model, self._copies[name])

    def update_ema(self, name: str, part: float) -> None:
        """Move a copy this part of the way to the weights."""
        wait(self.readers)
        for key, master in self._weights.masters.items():
            rows = self._copies[name][key].rows
            rows.lerp_(share(master).rows.to(rows.device, torch.float32), part)
            note_progress()
        if name in self._followers:
            self._weights.fill(self._followers[name], self._copies[name])

    def restart(self, name: str | None) -> None:
        """With a new optimizer, and the weights of a copy if one is named."""
        wait(self.readers)
        for key, kept in self._copies[name].items() if name else ():
            share(self._weights.masters[key]).rows.copy_(kept.rows)
        self._optimizer.reset()
        self._weights.publish()

    def publish(self) -> None:
        """Bring every model up to date with the state."""
        self._weights.publish()
        for name, model in self._followers.items():
            self._weights.fill(model, self._copies[name])

    def state(self) -> dict[str, Values]:
        """The live tensors, by kind of file."""
        return {WEIGHTS: self._weights.masters, OPTIMIZER: self._optimizer.state, **self._copies}
