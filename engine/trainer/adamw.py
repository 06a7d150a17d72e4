"""AdamW on a rank's shard of the master weights.

Wherever the tensors are kept, and in whichever dtype, the update is torch's fused kernel, in float32 on the
device. So offloading changes no bit.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from rlctl.config.schema.train import Train
from rlctl.engine.models.shards import Shard, local_shard
from rlctl.engine.trainer import offload
from rlctl.system.liveness import note_progress

_CHUNK_VALUES = 2**25  # how many offloaded values are brought to the device at a time


class _Tensors(NamedTuple):
    master: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class AdamW:
    def __init__(self, masters: Mapping[str, Tensor], device: torch.device, settings: Train) -> None:
        """Allocate the moments now, so that a fresh run and a resumed one use the same memory."""
        self._masters, self._device, self._settings = masters, device, settings
        offloaded = "parameters" in settings.offload or "optimizer" in settings.offload
        self._in_place = settings.master_dtype == "float32" and not offloaded
        self.state: dict[str, Shard] = {}
        """The keys are `exp_avg/NAME`, `exp_avg_sq/NAME` and `step/NAME`."""
        for name, master in masters.items():
            shard = local_shard(master)
            self.state[f"step/{name}"] = local_shard(torch.zeros(()))
            for kind in ("exp_avg", "exp_avg_sq"):
                self.state[f"{kind}/{name}"] = shard._replace(rows=self._zeros(shard.rows.shape))

    def _zeros(self, shape: torch.Size) -> Tensor:
        if "optimizer" in self._settings.offload:
            return offload.on_host(shape, torch.float32, self._device).zero_()
        return torch.zeros(shape, device=self._device)

    def _gradients(self) -> dict[str, Tensor]:
        """A weight without a gradient gets zeros, so that momentum and weight decay still apply."""
        return {
            name: torch.zeros_like(local_shard(master).rows)
            if master.grad is None
            else local_shard(master.grad).rows
            for name, master in self._masters.items()
        }

    def gradient_norm(self, shard_group: dist.ProcessGroup | None) -> float:
        """Return the L2 norm of the gradient, over the ranks that together hold it once."""
        norms = [
            torch.linalg.vector_norm(gradient.to(self._device), dtype=torch.float32)
            for gradient in self._gradients().values()
        ]
        squares = torch.stack(norms).cpu().double().square().sum()
        if shard_group:
            dist.all_reduce(squares, group=shard_group)
        return math.sqrt(squares.item())

    def step(self, lr: float, scale: float) -> None:
        """Multiply the gradients by `scale`, and update the master weights."""
        work = []
        for name, gradient in self._gradients().items():
            steps_done = int(self.state[f"step/{name}"].rows.add_(1)) - 1
            master = local_shard(self._masters[name]).rows
            moments = self.state[f"exp_avg/{name}"].rows, self.state[f"exp_avg_sq/{name}"].rows
            if master.numel():
                work.append((steps_done, _Tensors(master, gradient, *moments)))
        if not self._in_place:
            for steps_done, tensors in work:
                self._update_in_chunks(steps_done, tensors, lr, scale)
        elif work:
            self._update(work, lr, scale)

    def _update_in_chunks(self, steps_done: int, tensors: _Tensors, lr: float, scale: float) -> None:
        """Update float32 copies on the device, and write them back."""
        master, gradient, *moments = tensors
        flat = [master.view(-1), gradient.reshape(-1), *(moment.view(-1) for moment in moments)]
        for stored in zip(*(tensor.split(_CHUNK_VALUES) for tensor in flat), strict=True):
            copies = _Tensors(*(tensor.to(self._device, copy=True).float() for tensor in stored))
            self._update([(steps_done, copies)], lr, scale)
            for target, updated in zip(stored, copies, strict=True):
                if updated is not copies.gradient:
                    target.copy_(updated.to(target.dtype))
            note_progress()

    def _update(self, work: list[tuple[int, _Tensors]], lr: float, scale: float) -> None:
        columns = zip(*(tensors for _, tensors in work), strict=True)
        masters, gradients, exp_avgs, exp_avg_sqs = (list(column) for column in columns)
        if scale != 1:
            torch._foreach_mul_(gradients, scale)
        steps = [torch.full((), float(steps_done), device=self._device) for steps_done, _ in work]
        beta1, beta2 = self._settings.betas
        adamw(
            masters, gradients, exp_avgs, exp_avg_sqs, [], steps, fused=True, amsgrad=False, maximize=False,
            lr=lr, beta1=beta1, beta2=beta2, eps=self._settings.eps, weight_decay=self._settings.weight_decay,
        )  # fmt: skip

    def zero_grad(self) -> None:
        for master in self._masters.values():
            master.grad = None

    def reset(self) -> None:
        for shard in self.state.values():
            shard.rows.zero_()
