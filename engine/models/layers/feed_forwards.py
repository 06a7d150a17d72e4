"""The parts that work on one token at a time. Each returns its output, and its router's choices if any."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from rlctl.engine.kernels.moe.inputs import ExpertWeights, Routing
from rlctl.engine.kernels.rowwise import sigmoid
from rlctl.engine.models import lora
from rlctl.engine.models.architectures import parts
from rlctl.engine.models.layers.builder import PartBuilder


class DenseMLP:
    def __init__(self, part: parts.GatedMLP, owner: nn.Module, builder: PartBuilder) -> None:
        self.gate_up_proj = builder.projection(owner, *part.gate_up_proj)
        self.down_proj = builder.projection(owner, part.down_proj)
        self.glu = partial(builder.kernels.glu, form=part.glu)

    def __call__(self, x: Tensor) -> tuple[Tensor, None]:
        return self.down_proj(self.glu(self.gate_up_proj(x))), None


class SharedExpert:
    def __init__(self, part: parts.SharedExpert, owner: nn.Module, builder: PartBuilder) -> None:
        self._mlp = DenseMLP(part.mlp, owner, builder)
        self._gate = owner.get_submodule(part.gate)
        self._kernels = builder.kernels.moe

    def __call__(self, x: Tensor) -> Tensor:
        # The gate uses the router's kernel, because a BLAS matmul with one output is not batch-invariant.
        logits = self._kernels.router_logits(x, *lora.router_weight(self._gate))
        return self._mlp(x)[0] * sigmoid(logits).to(x.dtype)


class MixtureOfExperts:
    def __init__(self, part: parts.MixtureOfExperts, owner: nn.Module, builder: PartBuilder) -> None:
        self._part, self._kernels = part, builder.kernels.moe
        self._router, self._experts = owner.get_submodule(part.router), owner.get_submodule(part.experts)
        self._glu = partial(builder.kernels.glu, form=part.glu)
        self._shared = SharedExpert(part.shared, owner, builder) if part.shared else None
        self.count = part.count
        self.base_experts: nn.Module = lora.base_module(self._experts)
        """transformers' module of experts, inside any of peft's wrappers."""
        self.run_experts: Callable[[Tensor, Tensor, Tensor], Tensor] = self.local_experts
        """Expert parallelism replaces this with a dispatch to the ranks that hold the experts."""

    def __call__(self, x: Tensor) -> tuple[Tensor, Routing]:
        part = self._part
        routing = self._kernels.route(x, *lora.router_weight(self._router), part.top_k, part.normalize)
        out = self.run_experts(x, routing.experts, routing.weights)
        return out + self._shared(x) if self._shared else out, routing

    def local_experts(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Run the experts that this rank holds, among which `chosen` are indices."""
        gate_up, down = self._stack("gate_up_proj"), self._stack("down_proj")
        return self._kernels.experts(x, chosen, weights, gate_up, down, self._glu)

    def _stack(self, name: str) -> ExpertWeights:
        bias_name = f"{name}_bias" if self._part.has_bias else None
        return lora.expert_weights(self._experts, name, bias_name, self._part.transposed)


def build_feed_forward(
    part: parts.GatedMLP | parts.MixtureOfExperts, owner: nn.Module, builder: PartBuilder
) -> DenseMLP | MixtureOfExperts:
    if isinstance(part, parts.GatedMLP):
        return DenseMLP(part, owner, builder)
    return MixtureOfExperts(part, owner, builder)
