"""A tiny model that comes with remote code: an MoE with a module for each expert, which leaves an expert
that gets no token out of the graph."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support.models import make_model

CODE = """
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class Mixture(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 24, bias=False)
        self.experts = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(24))
        self.register_buffer("kept", torch.zeros(24))
        self.register_buffer("computed", torch.linspace(1, 2, width), persistent=False)

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, chosen = (self.router(rows) + self.kept).softmax(1).max(1)
        out = torch.zeros_like(rows)
        for index in chosen.unique().tolist():
            out[chosen == index] = self.experts[index](rows[chosen == index])
        return (out * shares[:, None] * self.computed).view_as(x)


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Mixture(config.hidden_size)
        self.post_init()
"""


def make_own_model(folder):
    make_model(folder, "llama")
    (folder / "own.py").write_text(CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    changes = {"model_type": "own", "auto_map": classes, "architectures": ["OwnForCausalLM"]}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    for layer in model.model.layers:
        layer.mlp.kept.copy_(torch.randn(24))
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return folder
