"""Linear layers whose frozen weights stay quantised, and are dequantised for one matmul at a time."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlctl.engine.kernels.low_rank import qlora_matmul
from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.models.bnb import QuantisedWeight
from rlctl.engine.models.lora import active_factors, base_name


class QuantisedLinear(nn.Module):
    """Replaces an `nn.Linear`, or GPT-2's `Conv1D`, whose weight is transposed.

    The weight is neither a parameter nor a buffer. So FSDP leaves it whole, and several models can share it.
    """

    quantised: QuantisedWeight

    def __init__(self, original: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.is_conv1d = not isinstance(original, nn.Linear)
        shape = original.weight.shape
        self.out_features, self.in_features = shape[::-1] if self.is_conv1d else shape
        self.bias: nn.Parameter | None = original.bias
        self._dtype = dtype

    @property
    def weight(self) -> Tensor:
        """A dequantised copy, for a model of transformers that reads a layer's weight itself."""
        weight = self.quantised.dequantise(self._dtype)
        return weight.T if self.is_conv1d else weight

    def forward(self, x: Tensor) -> Tensor:
        biases: list[Tensor] = [] if self.bias is None else [self.bias]
        rows = x.reshape(-1, self.in_features)
        out = qlora_matmul(rows, False, lambda: [self.quantised.dequantise(self._dtype)], biases, [None])
        return out.view(*x.shape[:-1], self.out_features)


def replace_layers(
    model: nn.Module, weights: Collection[str], dtype: torch.dtype
) -> dict[str, QuantisedLinear]:
    """Replace the layers of the named weights, also inside peft's layers. Return them by those names."""
    layers = {}
    for path, module in list(model.named_modules()):
        name = f"{base_name(path)}.weight"
        if name in weights and not hasattr(module, "base_layer"):
            layers[name] = QuantisedLinear(module, dtype)
            model.set_submodule(path, layers[name])
    return layers


class QuantisedProjection(Projection):
    """A projection whose layers may be quantised, and may be peft's.

    The adapter is never merged, so sampling and training make the same call.
    """

    def __call__(self, rows: Tensor) -> Tensor:
        updates = [active_factors(layer) for layer in self._layers]
        biases: list[Tensor] = [layer.bias for layer in self._layers] if self.size[2] else []
        dequantise = partial(self._dequantise, rows.dtype, rows.device)
        return qlora_matmul(rows, self._is_tiled(), dequantise, biases, updates)

    @torch.no_grad()
    def _dequantise(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """Return the weights of the base model, adjacent in a new tensor."""
        inputs, outputs, _ = self.size
        fused = torch.empty(outputs, inputs, dtype=dtype, device=device)
        weights = list(fused.split([layer.out_features for layer in self._layers]))
        for layer, weight in zip(self._layers, weights, strict=True):
            base = getattr(layer, "base_layer", layer)
            if isinstance(base, QuantisedLinear):
                base.quantised.dequantise_into(weight)
            else:
                weight.copy_(base.weight)
        return weights

    def fuse_storage(self) -> None:
        """The weights are fused as they are dequantised."""
