"""Tiny checkpoints with the configuration keys, tensor names, dtypes and files that each family publishes.

They are written by hand, because `save_pretrained` writes today's keys and layouts, which the makers did not.
"""

import json
from typing import NamedTuple

import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from tests.support.models import BOS, EOS, VOCABULARY, make_tokenizer

HIDDEN, MLP, HEADS, KV_HEADS, HEAD_DIM, WINDOW = 64, 96, 4, 2, 16, 8
EXPERTS, EXPERT_MLP, VISION = 4, 32, 16
_KEY_HEADS, _VALUE_HEADS = 2, 4
_SIZES = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 512,
    "vocab_size": VOCABULARY,
}
_DENSE = _SIZES | {"intermediate_size": MLP}
_TOP = {"bos_token_id": BOS, "eos_token_id": EOS, "torch_dtype": "bfloat16"}
_ROUTING = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_MLP}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
_PRE_NORMS = ("input_layernorm", "post_attention_layernorm")
_POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


class Checkpoint(NamedTuple):
    config: dict
    tensors: dict
    files: tuple = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
    other_files: tuple = ()
    """The same model in formats for other programs."""


def _random(*shape, dtype=torch.bfloat16):
    return (0.1 * torch.randn(shape)).to(dtype)


def _under(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _linear(name, outputs, inputs, bias=False):
    return {f"{name}.weight": _random(outputs, inputs)} | ({f"{name}.bias": _random(outputs)} if bias else {})


def _norms(*names, size=HIDDEN, mean=1):
    """Gemma and Qwen3.5 scale by one plus the weight, so their `mean` is 0."""
    return {f"{name}.weight": mean + _random(size) for name in names}


def _attention(bias=False, gated=False):
    queries, keys = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    tensors = _linear("q_proj", 2 * queries if gated else queries, HIDDEN, bias)
    tensors |= _linear("k_proj", keys, HIDDEN, bias) | _linear("v_proj", keys, HIDDEN, bias)
    return _under("self_attn", tensors | _linear("o_proj", HIDDEN, queries, bias))


def _qk_norms(mean=1):
    return _norms("self_attn.q_norm", "self_attn.k_norm", size=HEAD_DIM, mean=mean)


def _mlp(prefix="mlp", width=MLP):
    widening = _linear("gate_proj", width, HIDDEN) | _linear("up_proj", width, HIDDEN)
    return _under(prefix, widening | _linear("down_proj", HIDDEN, width))


def _separate_experts():
    tensors = _linear("mlp.gate", EXPERTS, HIDDEN)
    for expert in range(EXPERTS):
        tensors |= _mlp(f"mlp.experts.{expert}", EXPERT_MLP)
    return tensors


def _fused_experts():
    return _linear("mlp.gate", EXPERTS, HIDDEN) | {
        "mlp.experts.gate_up_proj": _random(EXPERTS, 2 * EXPERT_MLP, HIDDEN),
        "mlp.experts.down_proj": _random(EXPERTS, HIDDEN, EXPERT_MLP),
    }


def _decoder(layers, prefix="model", norm_mean=1):
    tensors = _linear("embed_tokens", VOCABULARY, HIDDEN) | _norms("norm", mean=norm_mean)
    for index, layer in enumerate(layers):
        tensors |= _under(f"layers.{index}", layer)
    return _under(prefix, tensors)


def _head():
    return _linear("lm_head", VOCABULARY, HIDDEN)


def _config(architecture, model_type, **keys):
    return {"architectures": [architecture], "model_type": model_type} | keys


def _qwen3_moe():
    """Qwen3-30B-A3B."""
    config = _config("Qwen3MoeForCausalLM", "qwen3_moe", **_TOP, **_DENSE, **_ROUTING, head_dim=HEAD_DIM)
    config |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    config |= {"rope_scaling": None, "rope_theta": 1e6, "tie_word_embeddings": False}
    config |= {"max_window_layers": 2, "sliding_window": None, "use_sliding_window": False}
    layers = [_attention() | _qk_norms() | _separate_experts() | _norms(*_PRE_NORMS) for _ in range(2)]
    return Checkpoint(config, _decoder(layers) | _head())


def _delta_net(small_dtype):
    values = _VALUE_HEADS * HEAD_DIM
    channels = 2 * _KEY_HEADS * HEAD_DIM + values
    tensors = _linear("in_proj_qkv", channels, HIDDEN) | _linear("in_proj_z", values, HIDDEN)
    tensors |= _linear("in_proj_a", _VALUE_HEADS, HIDDEN) | _linear("in_proj_b", _VALUE_HEADS, HIDDEN)
    tensors |= _linear("out_proj", HIDDEN, values)
    tensors |= {"conv1d.weight": 4 * _random(channels, 1, 4), "dt_bias": _random(_VALUE_HEADS)}
    tensors["A_log"] = _random(_VALUE_HEADS, dtype=small_dtype) - 2
    tensors["norm.weight"] = _random(HEAD_DIM, dtype=small_dtype) + 1
    return _under("linear_attn", tensors)


def _qwen_vision():
    block = _linear("attn.qkv", 3 * VISION, VISION, True) | _linear("attn.proj", VISION, VISION, True)
    block |= _linear("mlp.linear_fc1", VISION, VISION, True) | _linear("mlp.linear_fc2", VISION, VISION, True)
    tensors = _under("blocks.0", block) | _linear("pos_embed", 4, VISION)
    for norm in ("blocks.0.norm1", "blocks.0.norm2", "merger.norm"):
        tensors |= _norms(norm, size=VISION) | {f"{norm}.bias": _random(VISION)}
    tensors |= _linear("merger.linear_fc1", 4 * VISION, 4 * VISION, True)
    tensors |= _linear("merger.linear_fc2", HIDDEN, 4 * VISION, True)
    tensors |= _under("patch_embed.proj", {"weight": _random(VISION, 3, 2, 2, 2), "bias": _random(VISION)})
    return _under("model.visual", tensors)


def _qwen_hybrid(architecture, model_type, sizes, mlp, draft_mlp, small_dtype, tied):
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    text = sizes | {"model_type": f"{model_type}_text", "dtype": "bfloat16", "eos_token_id": EOS}
    text |= {"head_dim": HEAD_DIM, "attn_output_gate": True, "mlp_only_layers": []}
    text |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    text |= {"linear_key_head_dim": HEAD_DIM, "linear_value_head_dim": HEAD_DIM, "linear_conv_kernel_dim": 4}
    text |= {"linear_num_key_heads": _KEY_HEADS, "linear_num_value_heads": _VALUE_HEADS}
    text |= {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    text |= {"rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [1, 1, 0]}}
    text |= {"tie_word_embeddings": True} if tied else {}
    vision = {"model_type": model_type, "depth": 1, "hidden_size": VISION, "intermediate_size": VISION}
    vision |= {"num_heads": 2, "num_position_embeddings": 4, "out_hidden_size": HIDDEN, "patch_size": 2}
    vision |= {"spatial_merge_size": 2, "temporal_patch_size": 2, "deepstack_visual_indexes": []}
    config = _config(architecture, model_type, text_config=text, vision_config=vision)

    def full_attention():
        return _attention(gated=True) | _qk_norms(0)

    layers = [
        mixer | mlp() | _norms(*_PRE_NORMS, mean=0) for mixer in (_delta_net(small_dtype), full_attention())
    ]
    draft = _under("layers.0", full_attention() | draft_mlp() | _norms(*_PRE_NORMS, mean=0))
    draft |= _linear("fc", HIDDEN, 2 * HIDDEN) | _norms("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    tensors = _decoder(layers, "model.language_model", 0) | _qwen_vision() | _under("mtp", draft)
    return Checkpoint(config | {"tie_word_embeddings": tied}, tensors if tied else tensors | _head())


def _qwen3_5():
    """Qwen3.5-0.8B, which has an index for its only file."""
    names = "Qwen3_5ForConditionalGeneration", "qwen3_5"
    checkpoint = _qwen_hybrid(*names, _DENSE, _mlp, _mlp, torch.float32, tied=True)
    return checkpoint._replace(files=("model.safetensors-00001-of-00001.safetensors",))


def _qwen_hybrid_moe(draft_experts, small_dtype):
    def with_shared_expert(experts):
        return lambda: (
            experts() | _mlp("mlp.shared_expert", EXPERT_MLP) | _linear("mlp.shared_expert_gate", 1, HIDDEN)
        )

    names = "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"
    sizes = _SIZES | _ROUTING | {"shared_expert_intermediate_size": EXPERT_MLP}
    mlps = with_shared_expert(_fused_experts), with_shared_expert(draft_experts)
    return _qwen_hybrid(*names, sizes, *mlps, small_dtype, tied=False)


def _qwen3_5_moe():
    """Qwen3.5-35B-A3B. Its decoder's experts are fused, and its multi-token prediction head's are not."""
    return _qwen_hybrid_moe(_separate_experts, torch.float32)


def _qwen3_6_moe():
    """Qwen3.6-35B-A3B, which is all in bfloat16."""
    return _qwen_hybrid_moe(_fused_experts, torch.bfloat16)


_GEMMA_TEXT = _DENSE | {"head_dim": HEAD_DIM, "query_pre_attn_scalar": 24}
_GEMMA_TEXT |= {"sliding_window": WINDOW, "sliding_window_pattern": 2}


def _gemma_decoder(prefix):
    names = {*_PRE_NORMS, "pre_feedforward_layernorm", *_POST_NORMS}
    layers = [_attention() | _qk_norms(0) | _mlp() | _norms(*sorted(names), mean=0) for _ in range(2)]
    return _decoder(layers, prefix, 0)


def _gemma3_text():
    """Gemma 3 1B. Its head is tied by default, with no key that says so."""
    config = _config("Gemma3ForCausalLM", "gemma3_text", **_TOP, **_GEMMA_TEXT, cache_implementation="hybrid")
    config |= {"rope_local_base_freq": 10_000, "rope_scaling": None, "rope_theta": 1_000_000}
    config |= {"attn_logit_softcapping": None, "final_logit_softcapping": None, "pad_token_id": 0}
    return Checkpoint(config, _gemma_decoder("model"), ("model.safetensors",))


def _siglip():
    layer = {}
    for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
        layer |= _linear(f"self_attn.{name}", VISION, VISION, True)
    layer |= _linear("mlp.fc1", VISION, VISION, True) | _linear("mlp.fc2", VISION, VISION, True)
    tensors = _under("encoder.layers.0", layer) | _linear("embeddings.position_embedding", 4, VISION)
    for norm in ("encoder.layers.0.layer_norm1", "encoder.layers.0.layer_norm2", "post_layernorm"):
        tensors |= _norms(norm, size=VISION) | {f"{norm}.bias": _random(VISION)}
    patches = {"weight": _random(VISION, 3, 2, 2), "bias": _random(VISION)}
    return _under("vision_tower.vision_model", tensors | _under("embeddings.patch_embedding", patches))


def _gemma3():
    """Gemma 3 4B, whose configuration leaves the RoPE bases to the library's defaults."""
    text = _GEMMA_TEXT | {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    vision = {"model_type": "siglip_vision_model", "hidden_size": VISION, "intermediate_size": VISION}
    vision |= {"num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
    config = _config("Gemma3ForConditionalGeneration", "gemma3", eos_token_id=[EOS], torch_dtype="bfloat16")
    config |= {"text_config": text, "vision_config": vision | {"vision_use_head": False}}
    projector = _norms("mm_soft_emb_norm", size=VISION)
    projector["mm_input_projection_weight"] = _random(VISION, HIDDEN)
    tensors = _gemma_decoder("language_model.model") | _siglip() | _under("multi_modal_projector", projector)
    return Checkpoint(config | {"mm_tokens_per_image": 4}, tensors)


def _llama_layers():
    return [_attention() | _mlp() | _norms(*_PRE_NORMS) for _ in range(2)]


def _mistral():
    """Mistral 7B v0.3."""
    config = _config("MistralForCausalLM", "mistral", **_TOP, **_DENSE, rope_theta=1e6, sliding_window=None)
    config |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    other_files = ("consolidated.safetensors", "params.json")
    return Checkpoint(config, _decoder(_llama_layers()) | _head(), other_files=other_files)


def _olmo3():
    """OLMo 3 7B. Its one `rope_scaling` is for the full-attention layers only."""
    config = _config("Olmo3ForCausalLM", "olmo3", **_DENSE, **_ALTERNATING, dtype="bfloat16")
    config |= {"rope_scaling": _YARN | {"attention_factor": 1.2079441541679836}, "rope_theta": 500_000}
    config |= {"eos_token_id": EOS, "pad_token_id": 0, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}

    def layer():
        query_norm = _norms("self_attn.q_norm", size=HEADS * HEAD_DIM)
        key_norm = _norms("self_attn.k_norm", size=KV_HEADS * HEAD_DIM)
        return _attention() | query_norm | key_norm | _mlp() | _norms(*_POST_NORMS)

    return Checkpoint(config, _decoder([layer(), layer()]) | _head())


def _smollm3():
    """SmolLM3-3B."""
    config = _config("SmolLM3ForCausalLM", "smollm3", **_TOP, **_DENSE, layer_types=["full_attention"] * 2)
    config |= {"no_rope_layer_interval": 2, "no_rope_layers": [1, 0], "rope_scaling": None, "rope_theta": 5e6}
    config |= {"max_window_layers": 1, "sliding_window": None, "use_sliding_window": False}
    config |= {"pad_token_id": 0, "pretraining_tp": 2, "tie_word_embeddings": True, "use_cache": False}
    return Checkpoint(config, _decoder(_llama_layers()))


def _mxfp4_experts(name, outputs, inputs):
    blocks = EXPERTS, outputs, inputs // 32
    return {
        f"mlp.experts.{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8),
        f"mlp.experts.{name}_scales": torch.randint(120, 124, blocks, dtype=torch.uint8),
        f"mlp.experts.{name}_bias": _random(EXPERTS, outputs),
    }


def _gpt_oss():
    """gpt-oss-20b, whose configuration names no dtype."""
    config = _config("GptOssForCausalLM", "gpt_oss", **_DENSE, **_ALTERNATING, head_dim=HEAD_DIM)
    config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "experts_per_token": 2}
    config |= {"rope_scaling": _YARN | {"truncate": False}, "rope_theta": 150_000}
    config |= {"attention_bias": True, "initial_context_length": 64, "swiglu_limit": 7.0}
    config |= {"eos_token_id": EOS, "pad_token_id": 0, "tie_word_embeddings": False}
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"modules_to_not_convert": unconverted, "quant_method": "mxfp4"}

    def layer():
        tensors = _attention(bias=True) | {"self_attn.sinks": 10 * _random(HEADS)} | _norms(*_PRE_NORMS)
        tensors |= _mxfp4_experts("gate_up_proj", 2 * MLP, HIDDEN) | _mxfp4_experts("down_proj", HIDDEN, MLP)
        return tensors | _linear("mlp.router", EXPERTS, HIDDEN, bias=True)

    files = tuple(f"model-0000{index}-of-00002.safetensors" for index in range(3))
    other_files = ("original/config.json", "original/model.safetensors", "metal/model.bin")
    return Checkpoint(config, _decoder([layer(), layer()]) | _head(), files, other_files)


PUBLISHED = {
    "qwen3_moe": _qwen3_moe,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5_moe,
    "qwen3_6_moe": _qwen3_6_moe,
    "gemma3_text": _gemma3_text,
    "gemma3": _gemma3,
    "mistral": _mistral,
    "olmo3": _olmo3,
    "smollm3": _smollm3,
    "gpt_oss": _gpt_oss,
}


def make_published(folder, family):
    """Tensors are dealt to the files in turn, so that the parts of a weight are in different files."""
    torch.manual_seed(0)
    config, tensors, files, other_files = PUBLISHED[family]()
    make_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    weight_map = {name: files[index % len(files)] for index, name in enumerate(tensors)}
    for file in files:
        share = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(share, folder / file, metadata={"format": "pt"})
    if files != ("model.safetensors",):
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in other_files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    return folder


def tensors_by_file(folder):
    return {path.name: load_file(path) for path in folder.glob("model*.safetensors")}


def serve_as_hub(original, snapshot, monkeypatch):
    """Make a download link into `snapshot` the files of `original` that the hub's library would choose."""

    def download(name, revision, allow_patterns, ignore_patterns=None):
        names = [str(path.relative_to(original)) for path in original.rglob("*") if path.is_file()]
        for chosen in filter_repo_objects(
            names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (snapshot / chosen).parent.mkdir(parents=True, exist_ok=True)
            if not (snapshot / chosen).exists():
                (snapshot / chosen).symlink_to(original / chosen)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
