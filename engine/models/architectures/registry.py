"""The architectures that run on the native kernels, by transformers' `model_type`."""

from rlctl.engine.models.architectures import llama, qwen2, qwen3

ARCHITECTURES = {
    "llama": llama.LLAMA,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
}
