"""gpt-oss: attention with sinks and a sliding window in every other layer, and experts with biases."""

from typing import Any

from rlctl.engine.kernels.activations import Glu
from rlctl.engine.models.architectures.base import Architecture, LayerSpec, window_of
from rlctl.engine.models.architectures.parts import Attention, MixtureOfExperts


def _layer(config: Any, index: int) -> LayerSpec:
    # Some releases of transformers have these two constants in their code, and not in the configuration.
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    experts = MixtureOfExperts(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        glu=Glu(alpha=alpha, limit=limit, up_offset=1.0, interleaved=True),
        transposed=True,
        has_bias=True,
        router="mlp.router",
    )
    attention = Attention.from_config(config, window=window_of(config, index), sinks="self_attn.sinks")
    return LayerSpec(attention, experts)


GPT_OSS = Architecture(_layer)
