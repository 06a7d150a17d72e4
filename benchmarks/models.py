"""The benchmarks' models: published architectures with random weights, and tiny stand-ins for a CPU."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import word_tokenizer
from benchmarks.hooks import random_weights
from benchmarks.hooks.random_weights import Noise

Architecture = dict[str, Any]
"""The keys of a config.json."""


def qwen3(hidden: int = 1024, layers: int = 28, heads: int = 16, vocabulary: int = 151_936) -> Architecture:
    """Return a dense Qwen3. The defaults are Qwen3-0.6B's."""
    return {
        "model_type": "qwen3",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": 128,
        "tie_word_embeddings": True,
    }


QWEN3_8B: Architecture = qwen3(hidden=4096, layers=36, heads=32) | {
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B: Architecture = qwen3(hidden=2048, layers=48, heads=32) | {
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
_QWEN3_5: Architecture = {
    "vocab_size": 248_320,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
}
QWEN3_5_0_8B: Architecture = _QWEN3_5 | {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
QWEN3_6_35B_A3B: Architecture = _QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
}
GEMMA3_1B: Architecture = {
    "model_type": "gemma3_text",
    "vocab_size": 262_144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}
_TINY = {
    "vocab_size": 8000,  # scripted lengths need the stop token's probability to stay far under 0.001
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "sliding_window": 8,
    "sliding_window_pattern": 2,
}


def tiny(architecture: Architecture) -> Architecture:
    """Shrink an architecture to two layers, which still have each kind of attention that it has."""
    return {key: _TINY.get(key, value) for key, value in architecture.items()}


def words(architecture: Architecture) -> list[str]:
    return [f"w{index}" for index in range(architecture["vocab_size"])]


def meta_model(architecture: Architecture) -> Any:
    no_special_tokens: Architecture = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**no_special_tokens | architecture))


def _distribution(model: Any, name: str) -> tuple[float, float]:
    """Return the mean and the standard deviation of a parameter's values."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if "Norm" in type(module).__name__:  # a norm that scales by 1 + weight starts from 0, and others from 1
        return type(module)(1).weight.item(), 0.0
    if attribute == "A_log":
        return math.log(4), 0.7
    if attribute == "dt_bias":  # time steps of about 0.01, so that the state lasts for tens of tokens
        return math.log(0.01), 1.0
    if isinstance(module, nn.Conv1d):
        return 0.0, 0.3
    if hasattr(model.config, "num_experts"):
        # Random layers make all tokens alike, and the routers then send them to the same few experts.
        # With these scales, a token's own embedding remains most of its hidden state.
        if isinstance(module, nn.Embedding):
            return 0.0, 1.0
        if name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
            return 0.0, 0.02 / math.sqrt(2 * model.config.num_hidden_layers)
    return 0.0, 0.02


def write_model(architecture: Architecture, folder: Path) -> None:
    """Write a model's folder. Its weights are zeros unless the reader has the patches of benchmarks/hooks."""
    model = meta_model(architecture)
    model.config.save_pretrained(folder)
    tensors = {
        name: Noise(list(parameter.shape), *_distribution(model, name))
        for name, parameter in model.named_parameters()
    }
    random_weights.write(folder / "model.safetensors", tensors)
    tokenizer = word_tokenizer(words(architecture))
    # Without an `auto_map`, transformers replaces the tokenizer's class for some model types.
    tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": [None, type(tokenizer).__name__]}
    tokenizer.save_pretrained(folder)
