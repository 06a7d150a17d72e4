"""Stand-ins for transformers' leaf modules, whose result for a token does not depend on the batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_ROWS = 16  # below this, BLAS libraries switch to matrix-vector kernels that sum in another order
_TILE = 64
_PROBED_ROWS = (16, 17, 48, 128, 256, 512)


class Linear(nn.Linear):
    tiled = False
    """Without gradients, multiply in tiles of one fixed shape. Slower, but right on any library."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if self.tiled and not torch.is_grad_enabled():
            out = torch.cat([self._product(tile, _TILE) for tile in rows.split(_TILE)])
        else:
            out = self._product(rows, _TILE if self.tiled else _FEWEST_ROWS)
        return out.view(*input.shape[:-1], self.out_features)

    def _product(self, rows: Tensor, at_least: int) -> Tensor:
        if len(rows) >= at_least:
            return F.linear(rows, self.weight, self.bias)
        return F.linear(F.pad(rows, (0, 0, 0, at_least - len(rows))), self.weight, self.bias)[: len(rows)]

    @torch.no_grad()
    def rows_are_independent(self) -> bool:
        """Libraries do not promise this, so it is tried on this layer's own shape.

        Each sum is of terms that cancel, which leaves only its rounding error. Two orders of summing then
        differ almost everywhere; with plain noise, rounding to bfloat16 hides nearly all of that.
        """
        chance, width = torch.Generator().manual_seed(0), self.in_features
        order = torch.randperm(width, generator=chance)

        def pairs(count: int, sign: int) -> Tensor:
            noise = torch.randn(2, count, width // 2, generator=chance)
            half = noise[0] * (3 * noise[1]).exp()
            return (
                F.pad(torch.cat([half, sign * half], 1), (0, width % 2))[:, order]
                .to(self.weight)
                .contiguous()
            )

        rows = pairs(_PROBED_ROWS[-1] + 3, -1)
        weight = pairs(64, 1)[torch.arange(self.out_features) % 64]
        bias = None if self.bias is None else torch.zeros_like(self.bias)
        whole = F.linear(rows, weight, bias)
        return all(
            torch.equal(F.linear(rows[3 : 3 + count].clone(), weight, bias), whole[3 : 3 + count])
            for count in _PROBED_ROWS
        )


def tile_where_needed(model: nn.Module) -> bool:
    """Switch the layers whose rows depend on the batch to fixed tiles. Returns whether there were any."""
    independent: dict[tuple[int, int, bool], bool] = {}
    for layer in model.modules():
        if isinstance(layer, Linear):
            shape = (layer.in_features, layer.out_features, layer.bias is None)
            if shape not in independent:
                independent[shape] = layer.rows_are_independent()
            layer.tiled = not independent[shape]
    return not all(independent.values())


class _CpuSilu(torch.autograd.Function):
    """torch's own takes a different `exp` for the elements left over at the end of each thread's share."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        wide = x.float()
        return (wide / wide.neg().exp_().add_(1)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors)


class Silu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = _CpuSilu.apply(x) if x.is_cpu else F.silu(x)  # type: ignore[no-untyped-call]
        return out


def install(model: nn.Module) -> None:
    """Put the stand-ins into a Llama-like model. Parameters keep their names."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                child.__class__ = Linear
            elif name == "act_fn":
                parent.register_module(name, Silu())
            elif type(child).__name__.endswith("RMSNorm"):
                original: Any = child
                fused = nn.RMSNorm(len(original.weight), eps=original.variance_epsilon)
                fused.weight = original.weight
                parent.register_module(name, fused)
