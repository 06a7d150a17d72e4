"""Reads the configuration of an EAGLE3 draft model, and checks that the draft model suits the policy.

Two layouts are in use: that of EAGLE and SpecForge, which is Llama's with a few more keys, and that of the
speculators library, which keeps Llama's keys in `transformer_layer_config`.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers import LlamaConfig

from rlctl.config.recipe import Recipe
from rlctl.engine.devices import runs_triton
from rlctl.engine.kernels.activations import GLUS
from rlctl.engine.models.architectures.parts import Attention
from rlctl.errors import BadInput, describe
from rlctl.run.plan import ModelShape

KEY = "rollout.draft_model"
FIX = "Name an EAGLE3 draft model that was trained for the policy."
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(NamedTuple):
    layer: Any
    """The `LlamaConfig` of the draft model's single decoder layer."""
    vocabulary: int
    """The tokens that the draft model can draft, which are the policy's most frequent."""
    read_layers: tuple[int, ...]
    """The policy's layers whose inputs the draft model reads."""
    norm_before_residual: bool


def _read_layers(config: dict[str, Any], layers: int) -> tuple[int, ...]:
    """SpecForge numbers the layers whose outputs are read, and speculators those whose inputs are."""
    if outputs := (config.get("eagle_config") or {}).get(_LAYER_IDS):
        return tuple(int(layer) + 1 for layer in outputs)
    return tuple(map(int, config.get(_LAYER_IDS) or (2, layers // 2, layers - 3)))


def read_eagle3_config(folder: Path, policy: ModelShape) -> Eagle3Config:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        layer = LlamaConfig.from_dict(config.get("transformer_layer_config") or dict(config))
        vocabulary = int(config.get("draft_vocab_size") or layer.vocab_size)
        read_layers = _read_layers(config, policy.layers)
    except Exception as error:  # transformers validates a configuration with errors of several libraries
        raise BadInput(KEY, f"{folder}/config.json cannot be read ({describe(error)[:200]})", FIX) from None
    if layer.num_hidden_layers != 1:
        raise BadInput(KEY, f"it has {layer.num_hidden_layers} layers, and an EAGLE3 draft model has 1", FIX)
    for name, own, expected in (
        ("hidden size", layer.hidden_size, policy.hidden),
        ("vocabulary", layer.vocab_size, policy.vocabulary),
    ):
        if own != expected:
            raise BadInput(KEY, f"it was made for a {name} of {own}, and the policy has {expected}", FIX)
    if not all(0 <= index < policy.layers for index in read_layers):
        raise BadInput(KEY, f"it reads layers {read_layers}, and the policy has {policy.layers} layers", FIX)
    return Eagle3Config(layer, vocabulary, read_layers, bool(config.get("norm_before_residual")))


def check_kernels(config: Eagle3Config, recipe: Recipe) -> None:
    """Refuse a draft model that the policy's kernels cannot run."""
    layer, attention = config.layer, Attention.from_config(config.layer)
    if reason := attention.why_unsupported(layer):
        raise BadInput(KEY, reason, FIX)
    if layer.hidden_act not in GLUS:
        raise BadInput(KEY, f"the kernels do not have its activation, {layer.hidden_act}", FIX)
    if recipe.resources.accelerator == "gpu" and not runs_triton(
        "gpu", recipe.model.dtype, attention.head_dim
    ):
        raise BadInput(KEY, f"the GPU kernels do not support its head size of {attention.head_dim}", FIX)
