"""Loads a bucket of weights within a server's own processes, since its routes take none from a file."""

import os
from typing import Any

from safetensors import safe_open

# SGLang fuses these two projections of latent attention, and silently drops either if it comes alone.
_Q_PROJ, _KV_PROJ = ".q_a_proj.", ".kv_a_proj_with_mqa."
_held_back: dict[str, Any] = {}


def load(model: Any, path: str) -> None:
    with safe_open(path, "pt") as file:
        model.load_weights((name, file.get_tensor(name)) for name in file.offset_keys())


def load_into_sglang(model: Any, _: object) -> None:
    """SGLang passes a loader nothing but tensors, so a link names the bucket."""
    with safe_open(os.environ["RLCTL_BUCKET"], "pt") as file:
        tensors = _held_back | {name: file.get_tensor(name) for name in file.offset_keys()}
    _held_back.clear()
    for name in [name for name in tensors if name.replace(_Q_PROJ, _KV_PROJ) not in tensors]:
        _held_back[name] = tensors.pop(name).clone()
    model.load_weights(iter(tensors.items()))
