"""The architectures that run on the native kernels, by transformers' `model_type`."""

from rlctl.engine.models.architectures import (
    gemma3,
    gpt_oss,
    llama,
    mistral,
    olmo3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)

ARCHITECTURES = {
    "gemma3": gemma3.GEMMA3,  # with a vision tower, which text does not pass through
    "gemma3_text": gemma3.GEMMA3,
    "gpt_oss": gpt_oss.GPT_OSS,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "olmo3": olmo3.OLMO3,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "smollm3": smollm3.SMOLLM3,
}
