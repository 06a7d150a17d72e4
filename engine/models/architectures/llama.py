"""Llama, and SmolLM2, which uses its classes. `attention_bias` and `mlp_bias` turn biases on."""

from rlctl.engine.models.architectures.base import Architecture, LayerSpec
from rlctl.engine.models.architectures.parts import Attention, SwiGLU

LLAMA = Architecture(
    model_class="LlamaForCausalLM",
    layer_types={"full_attention": LayerSpec(mixer=Attention(), feed_forward=SwiGLU())},
)
