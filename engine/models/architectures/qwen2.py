"""Qwen2 and Qwen2.5: Llama's layer, with biases on the query, key and value projections."""

from rlctl.engine.models.architectures.base import Architecture, LayerSpec
from rlctl.engine.models.architectures.parts import Attention, SwiGLU

QWEN2 = Architecture(
    model_class="Qwen2ForCausalLM",
    # Layers with a sliding window have another type, so a model that has any takes the fallback.
    layer_types={"full_attention": LayerSpec(mixer=Attention(), feed_forward=SwiGLU())},
)
