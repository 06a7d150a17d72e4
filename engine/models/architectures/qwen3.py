"""Dense Qwen3: Llama's layer, with an RMSNorm on each query head and each key head."""

from rlctl.engine.models.architectures.base import Architecture, LayerSpec
from rlctl.engine.models.architectures.parts import Attention, SwiGLU

_ATTENTION = Attention(qk_norm=("self_attn.q_norm", "self_attn.k_norm"))

QWEN3 = Architecture(
    model_class="Qwen3ForCausalLM",
    # Layers with a sliding window have another type, so a model that has any takes the fallback.
    layer_types={"full_attention": LayerSpec(mixer=_ATTENTION, feed_forward=SwiGLU())},
)
