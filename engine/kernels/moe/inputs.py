"""The inputs of a layer's experts: the router's choices, and the experts' weights."""

from typing import NamedTuple

from torch import Tensor

from rlctl.engine.kernels.low_rank import LoraFactors


class Routing(NamedTuple):
    experts: Tensor
    """[tokens, top_k] integers, best first. A tie goes to the lower index."""
    weights: Tensor
    """[tokens, top_k] in float32, differentiable."""
    logits: Tensor
    """[tokens, experts] in float32, differentiable."""


class ExpertWeights(NamedTuple):
    """One linear layer of every expert. With LoRA, the gradients are computed as in `low_rank.py`."""

    weight: Tensor
    """[experts, out, in], without the LoRA update. It may be a transposed view of the parameter."""
    bias: Tensor | None
    """[experts, out]."""
    lora: LoraFactors | None = None
    """The factors are [experts, rank, in] and [experts, out, rank], with any strides."""
    merged: Tensor | None = None
    """The weight plus its LoRA update. The backward pass does not keep this tensor."""

    @property
    def forward_weight(self) -> Tensor:
        return self.weight if self.merged is None else self.merged

    def parameters(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Return the weight, the bias and the two factors, since autograd does not look inside a tuple."""
        if self.lora is None:
            return self.weight, self.bias, None, None
        return self.weight, self.bias, self.lora.lora_a, self.lora.lora_b
