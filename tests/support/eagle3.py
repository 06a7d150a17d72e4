"""EAGLE3 draft models with random weights, in both layouts, and their forward pass in plain torch."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

HEADS, KV_HEADS, HEAD_DIM, THETA, EPS = 4, 2, 32, 500.0, 1e-3


def make_eagle3(folder, policy, layout="specforge", **changes):
    """Write a draft model for the policy in a folder. It reads the inputs of layers 1, 0 and 1."""
    target = json.loads((policy / "config.json").read_text())
    hidden, vocabulary = target["hidden_size"], target["vocab_size"]
    llama = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "rope_theta": THETA,
        "rms_norm_eps": EPS,
        "vocab_size": vocabulary,
    } | changes
    draftable = torch.arange(vocabulary) % 4 != 3
    shapes = {
        "fc": (hidden, 3 * hidden),
        "midlayer.self_attn.q_proj": (HEADS * HEAD_DIM, 2 * hidden),
        "midlayer.self_attn.k_proj": (KV_HEADS * HEAD_DIM, 2 * hidden),
        "midlayer.self_attn.v_proj": (KV_HEADS * HEAD_DIM, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, HEADS * HEAD_DIM),
        "midlayer.mlp.gate_proj": (48, hidden),
        "midlayer.mlp.up_proj": (48, hidden),
        "midlayer.mlp.down_proj": (hidden, 48),
        "lm_head": (int(draftable.sum()), hidden),
    }
    torch.manual_seed(0)
    weights = {f"{name}.weight": 0.15 * torch.randn(shape) for name, shape in shapes.items()}
    for name in (
        "midlayer.input_layernorm",
        "midlayer.hidden_norm",
        "midlayer.post_attention_layernorm",
        "norm",
    ):
        weights[f"{name}.weight"] = 1 + 0.3 * torch.randn(hidden)
    ids = draftable.nonzero()[:, 0]
    weights |= {"d2t": ids - torch.arange(len(ids)), "t2d": draftable}
    folder.mkdir()
    if layout == "specforge":
        config = llama | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, -1, 0]}}
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        config = {"transformer_layer_config": llama, "norm_before_residual": True}
        config["eagle_aux_hidden_state_layer_ids"] = [1, 0, 1]
        weights["embed_tokens.weight"] = torch.randn(vocabulary, hidden)
        renamed = {name.replace("midlayer", "layers.0"): tensor for name, tensor in weights.items()}
        save_file(renamed, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(ids)}))
    return weights


def _rotated(heads):
    angles = torch.arange(heads.shape[1])[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    rotated = torch.complex(*heads.chunk(2, 2)) * torch.exp(1j * angles)
    return torch.cat([rotated.real, rotated.imag], 2)


@torch.no_grad()
def greedy_drafts(weights, policy, tokens, count):
    """Return the drafts that follow `tokens`, recomputing the whole sequence for each."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], EPS)

    states = policy(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    hidden = linear("fc", torch.cat([states[1], states[0], states[1]], 2)[0])
    embedding = weights.get("embed_tokens.weight", policy.get_input_embeddings().weight)
    following = tokens[1:]
    for _ in range(count):
        normed = norm("midlayer.hidden_norm", hidden)
        x = torch.cat([norm("midlayer.input_layernorm", embedding[following]), normed], 1)
        query, key, value = (
            linear(f"midlayer.self_attn.{name}_proj", x).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
            for name in "qkv"
        )
        mixed = F.scaled_dot_product_attention(
            _rotated(query), _rotated(key), value, is_causal=True, enable_gqa=True
        )
        residual = normed if "embed_tokens.weight" in weights else hidden
        out = residual + linear("midlayer.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        x = norm("midlayer.post_attention_layernorm", out)
        gated = F.silu(linear("midlayer.mlp.gate_proj", x)) * linear("midlayer.mlp.up_proj", x)
        out = (out + linear("midlayer.mlp.down_proj", gated))[-1:]
        following.append(int(weights["t2d"].nonzero()[linear("lm_head", norm("norm", out)).argmax()]))
        hidden = torch.cat([hidden, out])
    return following[-count:]
