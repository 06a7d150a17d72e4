"""AdamW on a rank's rows of the masters. Wherever its tensors are kept, and in whichever dtype, the update
is torch's fused one, in float32 on the device. So offloading changes no bit."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from rlctl.config.schema.train import Train
from rlctl.engine.models.shards import Share, share
from rlctl.engine.trainer import offload
from rlctl.system.liveness import note_progress

_PIECE = 2**25  # values that are brought to the device at a time


class AdamW:
    def __init__(self, masters: Mapping[str, Tensor], device: torch.device, settings: Train) -> None:
        """The moments are made now, so that a fresh run and a resumed one use the same memory."""
        self._masters, self._device, self._settings = masters, device, settings
        self._in_place = settings.master_dtype == "float32" and not {"parameters", "optimizer"} & {
            *settings.offload
        }
        self.state: dict[str, Share] = {}
        """Named `exp_avg/NAME`, `exp_avg_sq/NAME` and `step/NAME`."""
        for name, master in masters.items():
            own = share(master)
            self.state[f"step/{name}"] = share(torch.zeros(()))
            for kind in ("exp_avg", "exp_avg_sq"):
                self.state[f"{kind}/{name}"] = own._replace(rows=self._zeros(own.rows.shape))

    def _zeros(self, shape: torch.Size) -> Tensor:
        if "optimizer" in self._settings.offload:
            return offload.on_host(shape, torch.float32, self._device).zero_()
        return torch.zeros(shape, device=self._device)

    def _gradients(self) -> dict[str, Tensor]:
        """Where nothing reached a master, momentum and decay still apply."""
        return {
            name: torch.zeros_like(share(one).rows) if one.grad is None else share(one.grad).rows
            for name, one in self._masters.items()
        }

    def gradient_norm(self) -> float:
        """Over all ranks."""
        norms = [
            torch.linalg.vector_norm(one.to(self._device), dtype=torch.float32)
            for one in self._gradients().values()
        ]
        squares = torch.stack(norms).cpu().double().square().sum()
        if dist.is_initialized():
            dist.all_reduce(squares)
        return math.sqrt(squares.item())

    def step(self, lr: float, scale: float) -> None:
        """The gradients are multiplied by `scale` first."""
        work = [
            (
                int(self.state[f"step/{name}"].rows.add_(1)) - 1,
                [share(self._masters[name]).rows, gradient]
                + [self.state[f"{kind}/{name}"].rows for kind in ("exp_avg", "exp_avg_sq")],
            )
            for name, gradient in self._gradients().items()
        ]
        work = [(done, tensors) for done, tensors in work if tensors[0].numel()]
        if self._in_place:
            self._update(work, lr, scale)
            return
        for done, (master, gradient, *moments) in work:
            flat = [master.view(-1), gradient.reshape(-1), *(one.view(-1) for one in moments)]
            for homes in zip(*(one.split(_PIECE) for one in flat), strict=True):
                here = [one.to(self._device, copy=True).float() for one in homes]
                self._update([(done, here)], lr, scale)
                for index in (0, 2, 3):
                    homes[index].copy_(here[index].to(homes[index].dtype))
                note_progress()

    def _update(self, work: list[tuple[int, list[Tensor]]], lr: float, scale: float) -> None:
        """Each entry has the number of steps so far; and a master, its gradient and its two moments."""
        if not work:
            return
        masters, gradients, first, second = map(list, zip(*(tensors for _, tensors in work), strict=True))
        if scale != 1:
            torch._foreach_mul_(gradients, scale)
        steps = [torch.full((), float(done), device=self._device) for done, _ in work]
        (beta1, beta2), eps, decay = self._settings.betas, self._settings.eps, self._settings.weight_decay
        adamw(
            masters, gradients, first, second, [], steps, fused=True, amsgrad=False, maximize=False,
            lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay,
        )  # fmt: skip

    def drop_gradients(self) -> None:
        for master in self._masters.values():
            master.grad = None

    def reset(self) -> None:
        for one in self.state.values():
            one.rows.zero_()
