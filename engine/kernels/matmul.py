"""Matrix products whose result for a token does not depend on the batch."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_ROWS = 16  # below this, BLAS libraries switch to matrix-vector kernels that sum in another order
_TILE = 64
_PROBED_ROWS: dict[str, tuple[int, ...]] = {"cpu": (16, 17, 48, 128, 256, 512)} | dict.fromkeys(
    ("cuda", "npu"), (16, 17, 32, 48, 96, 128, 256, 512, 4096)
)

Size = tuple[int, int, bool]
"""Of a product: inputs, outputs, and whether it has a bias."""


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, with no copy if the parts lie side by side in one storage."""
    first, end = parts[0], parts[0].data_ptr()
    for part in parts:
        if part.data_ptr() != end or part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr():
            return torch.cat(list(parts))
        end += part.nbytes
    return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None, at_least: int) -> Tensor:
    if len(rows) >= at_least:
        return F.linear(rows, weight, bias)
    return F.linear(F.pad(rows, (0, 0, 0, at_least - len(rows))), weight, bias)[: len(rows)]


def matmul(rows: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], tiled: bool) -> Tensor:
    weight, bias = joined(weights), joined(biases) if biases else None
    if tiled:
        return torch.cat([_multiply(tile, weight, bias, _TILE) for tile in rows.split(_TILE)])
    return _multiply(rows, weight, bias, _FEWEST_ROWS)


class _Product(torch.autograd.Function):
    """It keeps the weights themselves and no joined copy, so that FSDP can free them between the passes."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tiled: bool, count: int, *parameters: Tensor) -> Tensor:
        weights, biases = parameters[:count], parameters[count:]
        trained = any(ctx.needs_input_grad[3:])
        ctx.save_for_backward(rows if trained else None, *weights)
        ctx.biases = len(biases)
        return matmul(rows, weights, biases, tiled)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, *weights = ctx.saved_tensors
        by_rows, sizes = gradient @ joined(weights), [len(weight) for weight in weights]
        if rows is None:
            return by_rows, None, None, *[None] * (len(weights) + ctx.biases)
        by_bias = gradient.sum(0).split(sizes) if ctx.biases else ()
        return by_rows, None, None, *(gradient.T @ rows).split(sizes), *by_bias


class Projection:
    """Linear layers that have one input, as a single product."""

    def __init__(self, *layers: nn.Linear) -> None:
        self._layers = layers
        outputs = sum(layer.out_features for layer in layers)
        self.size: Size = (layers[0].in_features, outputs, layers[0].bias is not None)
        self.tiled_in_sampling = self.tiled_in_training = False
        """Multiply in tiles of one fixed shape. Slower, but right on any library."""

    def __call__(self, rows: Tensor) -> Tensor:
        tiled, parameters = self._is_tiled(), [one for kind in self._parameters() for one in kind]
        out: Tensor = _Product.apply(rows, tiled, len(self._layers), *parameters)  # type: ignore[no-untyped-call]
        return out

    def _is_tiled(self) -> bool:
        return self.tiled_in_training if torch.is_grad_enabled() else self.tiled_in_sampling

    def _parameters(self) -> list[list[Tensor]]:
        kinds = ("weight", "bias") if self.size[2] else ("weight",)
        return [[getattr(layer, kind) for layer in self._layers] for kind in kinds]

    @torch.no_grad()
    def lay_side_by_side(self) -> None:
        """Once the weights are where they will stay. It saves a copy in each call."""
        for parts in self._parameters():
            for part, place in zip(parts, joined(parts).split([len(part) for part in parts]), strict=True):
                part.data = place


def rows_are_independent(size: Size, like: Tensor) -> bool:
    """Libraries do not promise this, so it is tried on a product's own shape, dtype and device.

    Each sum is of terms that cancel, which leaves only its rounding error. Two orders of summing then
    differ almost everywhere; with plain noise, rounding to bfloat16 hides nearly all of that.
    """
    (width, outputs, has_bias), counts = size, _PROBED_ROWS[like.device.type]
    chance = torch.Generator().manual_seed(0)
    order = torch.randperm(width, generator=chance)

    def pairs(count: int, sign: int) -> Tensor:
        noise = torch.randn(2, 67, width // 2, generator=chance)
        half = noise[0] * (3 * noise[1]).exp()
        few = F.pad(torch.cat([half, sign * half], 1), (0, width % 2))[:, order].to(like)
        return few[torch.arange(count) % len(few)].contiguous()

    rows, weight = pairs(counts[-1] + 3, -1), pairs(outputs, 1)
    bias = like.new_zeros(outputs) if has_bias else None
    whole = _multiply(rows, weight, bias, 0)
    return all(
        torch.equal(_multiply(rows[3 : 3 + count].clone(), weight, bias, 0), whole[3 : 3 + count])
        for count in counts
    )


def batch_dependent(projections: Iterable[Projection], like: Tensor) -> set[Size]:
    """The sizes that need tiles."""
    return {size for size in {one.size for one in projections} if not rows_are_independent(size, like)}
