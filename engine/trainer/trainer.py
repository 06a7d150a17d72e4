"""One rank of the trainer: it scores, takes optimizer steps, and saves its share of the state."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from rlctl.checkpoints import OPTIMIZER, WEIGHTS
from rlctl.engine.algorithms.verbs import Loss, Update
from rlctl.engine.devices import Device
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.trainer import shards
from rlctl.engine.trainer.batches import MicroBatch, collate, cut
from rlctl.engine.trainer.weights import Weights, gathered
from rlctl.engine.trajectory import Floats, Key, Trajectory
from rlctl.events import Segment
from rlctl.recipe import Train

_FILLER = Trajectory(Key(0, "train", 0), [Segment("prompt", [0, 0]), Segment("model", [0])], "length")


class Trainer:
    def __init__(self, weights: Weights, device: Device, settings: Train, token_budget: int) -> None:
        self.models: dict[str, LanguageModel] = {"policy": weights.trained}
        self._weights, self._device, self.token_budget = weights, device, token_budget
        self._max_norm = settings.max_grad_norm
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
        for batch, real in self._micro_batches(trajectories):
            scores, _ = self.models[model](batch, temperature)
            if real:
                logprobs.append(scores)
        return _per_trajectory(logprobs, trajectories)

    def train(self, trajectories: Sequence[Trajectory], loss: Loss, lr: float) -> Update:
        """One optimizer step on this rank's share of a mini-batch. The sums are this rank's too."""
        logprobs = []
        sums: dict[str, Tensor] = {}
        for batch, real in self._micro_batches(trajectories):
            with record_function("forward"):
                scores, entropy = self.models["policy"](batch, loss.temperature)
                terms = loss(scores, entropy, batch.arrays) if real else {"loss": scores.sum() * 0}
            with record_function("backward"):
                terms["loss"].backward()
            if real:
                logprobs.append(scores.detach())
                sums |= {name: term.detach().double() + sums.get(name, 0) for name, term in terms.items()}
        with record_function("optimizer"):
            grad_norm = self._step(lr)
        return Update(
            grad_norm=grad_norm,
            sums={name: total.item() for name, total in sums.items()},
            logprobs=_per_trajectory(logprobs, trajectories),
        )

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

    def _micro_batches(self, trajectories: Sequence[Trajectory]) -> Iterator[tuple[MicroBatch, bool]]:
        """Each pass is a collective, so a rank with less to do makes up the number with fillers."""
        packed = self.models["policy"].tuned
        parts = cut(trajectories, self.token_budget, packed=packed)
        count = torch.tensor(len(parts))
        if dist.is_initialized():
            dist.all_reduce(count, dist.ReduceOp.MAX)
        for index in range(int(count)):
            real = index < len(parts)
            yield collate(parts[index] if real else [_FILLER], self._device.torch, packed=packed), real

    def load(self, folder: Path) -> None:
        wait(self.readers)
        for kind, tensors in self.state().items():
            shards.read(folder, kind, tensors)
        self._weights.publish()

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors. The optimizer's are named `exp_avg/NAME`, `exp_avg_sq/NAME` and `step/NAME`."""
        masters = self._weights.masters
        moments = {
            f"{kind}/{name}": tensor
            for name, master in masters.items()
            for kind, tensor in self._optimizer.state[master].items()
        }
        return {WEIGHTS: dict(masters), OPTIMIZER: moments}


def _per_trajectory(logprobs: list[Tensor], trajectories: Sequence[Trajectory]) -> list[Floats]:
    if not trajectories:
        return []
    ends = np.cumsum([trajectory.sampled_count for trajectory in trajectories])
    return np.split(torch.cat(logprobs).cpu().numpy(), ends[:-1])
