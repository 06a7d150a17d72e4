"""One rank of the trainer: it scores, takes optimizer steps, and holds its share of the state."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from rlctl.checkpoints import OPTIMIZER, WEIGHTS
from rlctl.engine.algorithms.verbs import Loss, Update
from rlctl.engine.devices import Device
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.trainer.batches import MicroBatch, collate, cut, per_trajectory
from rlctl.engine.trainer.teachers import Teachers
from rlctl.engine.trainer.weights import Weights, fill, gathered
from rlctl.engine.trajectory import Floats, Key, Trajectory
from rlctl.events import Segment
from rlctl.recipe import Train

_FILLER = Trajectory(Key(0, "train", 0), [Segment("prompt", [0, 0]), Segment("model", [0])], "length")


class Trainer:
    def __init__(self, weights: Weights, device: Device, settings: Train, token_budget: int) -> None:
        self.models: dict[str, LanguageModel] = {"policy": weights.trained}
        self._weights, self._device, self.token_budget = weights, device, token_budget
        self._max_norm = settings.max_grad_norm
        self._copies: dict[str, dict[str, Tensor]] = {}
        self._followers: dict[str, LanguageModel] = {}
        self.readers: list[Future[Any]] = []
        """Threads that are copying the state, which must not change until they are done."""
        self._optimizer = torch.optim.AdamW(
            weights.masters.values(),
            betas=(settings.betas[0], settings.betas[1]),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # Made now rather than by the first update, so that a fresh run and a resumed one use the same memory.
        for master in weights.masters.values():
            self._optimizer.state[master] = {
                "step": torch.zeros((), device=device.torch),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }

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
        sums: dict[str, Tensor] = {}
        for batch, real in self._micro_batches(parts):
            with record_function("forward"), torch.set_grad_enabled(lr is not None):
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
                sums |= {name: term.detach().double() + sums.get(name, 0) for name, term in terms.items()}
        with record_function("optimizer"):
            grad_norm = 0.0 if lr is None else self._step(lr)
        arrays = {name: per_trajectory(values, trajectories) for name, values in found.items()}
        totals = {name: total.item() for name, total in sums.items()}
        return Update(grad_norm, totals, arrays.pop("logprobs", []), arrays)

    def _step(self, lr: float) -> float:
        masters = list(self._weights.masters.values())
        for master in masters:
            if master.grad is None:  # nothing reached it, but momentum and decay still apply
                master.grad = torch.zeros_like(master)
        norm = gathered(torch.nn.utils.get_total_norm([m.grad for m in masters if m.grad is not None]))
        if math.isfinite(size := norm.item()):
            if size > self._max_norm:
                torch.nn.utils.clip_grads_with_norm_(masters, self._max_norm, norm)
            self._optimizer.param_groups[0]["lr"] = lr
            wait(self.readers)
            self._optimizer.step()
            self._weights.publish()
        self._optimizer.zero_grad()
        return size

    def _cut(self, trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
        return cut(trajectories, self.token_budget, packed=self._weights.trained.tuned)

    def _micro_batches(self, parts: list[list[Trajectory]]) -> Iterator[tuple[MicroBatch, bool]]:
        """Each pass is a collective, so a rank with less to do makes up the number with fillers."""
        packed = self._weights.trained.tuned
        count = torch.tensor(len(parts))
        if dist.is_initialized():
            dist.all_reduce(count, dist.ReduceOp.MAX)
        for index in range(int(count)):
            real = index < len(parts)
            yield collate(parts[index] if real else [_FILLER], self._device.torch, packed=packed), real

    def keep_copy(self, name: str, model: LanguageModel | None) -> None:
        """Of the weights as they are now. A model that is given follows the copy."""
        self._copies[name] = {key: master.detach().clone() for key, master in self._weights.masters.items()}
        self._followers |= {name: model} if model else {}

    @torch.no_grad()
    def remember(self, name: str, share: float) -> None:
        """Move a copy this share of the way to the weights."""
        wait(self.readers)
        for key, master in self._weights.masters.items():
            self._copies[name][key].lerp_(master, share)
        if name in self._followers:
            fill(self._followers[name], self._copies[name])

    @torch.no_grad()
    def restart(self, name: str | None) -> None:
        """With a new optimizer, and the weights of a copy if one is named."""
        wait(self.readers)
        for key, master in self._weights.masters.items():
            if name:
                master.copy_(self._copies[name][key])
            for moment in self._optimizer.state[master].values():
                moment.zero_()
        self._weights.publish()

    def publish(self) -> None:
        """Bring every model up to date with the state."""
        self._weights.publish()
        for name, model in self._followers.items():
            fill(model, self._copies[name])

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors. The optimizer's are named `exp_avg/NAME`, `exp_avg_sq/NAME` and `step/NAME`."""
        masters = self._weights.masters
        moments = {
            f"{kind}/{name}": tensor
            for name, master in masters.items()
            for kind, tensor in self._optimizer.state[master].items()
        }
        return {WEIGHTS: dict(masters), OPTIMIZER: moments, **self._copies}
