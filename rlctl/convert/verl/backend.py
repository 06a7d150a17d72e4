"""Finds which of verl's training backends a script chose. Each has its own optimizer and LoRA keys."""

from typing import Literal

from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import ACTOR

Backend = Literal["fsdp", "megatron", "veomni", "torchtitan"]

_BACKENDS: dict[str, Backend] = {
    "dp": "fsdp",
    "fsdp": "fsdp",
    "fsdp2": "fsdp",
    "fsdp_turbo": "fsdp",
    "megatron": "megatron",
    "mindspeed": "megatron",
    "veomni": "veomni",
    "torchtitan": "torchtitan",
}


def chosen_backend(flags: Flags) -> Backend:
    """Return the backend. Scripts for different versions of verl choose it with different flags."""
    choices = [
        flags.choice(flag, "dp", _BACKENDS)
        for flag in ("model_engine", f"{ACTOR}.model_engine", f"{ACTOR}.strategy")
    ]
    if "megatron" in flags.text("--config-name", ""):
        choices.append("megatron")
    return next((backend for backend in choices if backend != "fsdp"), "fsdp")
