"""Translates `memory_share`, a share of a device's whole memory, into what each server needs to be told."""

import os

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.engine.models import memory_estimate
from rlctl.run.plan import ModelShape
from rlctl.system import machine
from rlctl.system.resources import NPU_PREFIX, VISIBLE

_STATIC_FRACTION = 0.9
"""The most of a server's memory that its weights and cache may take. The rest is for its activations."""


def share_of_free_memory(settings: Engine, accelerator: str) -> float:
    """Return `memory_share` as a share of what is free now on this process's devices, as SGLang takes it."""
    share = settings.resolved_memory_share
    if settings.devices_per_node or accelerator == "cpu":  # no trainer holds a part of a device
        return share
    prefix = NPU_PREFIX if accelerator == "npu" else ""
    devices = {prefix + name for name in os.environ.get(VISIBLE[accelerator], "").split(",") if name}
    free_fractions = [
        1 - load.memory_used / load.memory_total
        for load in machine.measure_loads()
        if devices & {load.device, load.uuid} and load.memory_used and load.memory_total
    ]
    free = min(free_fractions, default=1.0)  # SGLang sizes every rank's cache by the fullest device
    return max(share, round(share / max(free, share / _STATIC_FRACTION), 3))


def fitting_states(settings: Engine, shape: ModelShape, recipe: Recipe) -> int | None:
    """Return how many sequences' recurrent states fit beside a hybrid model's weights in a server's memory.

    Returns None if the model has no such state, or the size of the device is not known.
    """
    accelerator, value_bytes = recipe.resources.accelerator, memory_estimate.value_bytes(recipe)
    state_bytes = sum(
        layer.count * (4 * layer.recurrent_state + value_bytes * layer.conv_state)
        for layer in shape.layer_shapes
    )
    device_bytes = machine.memory_bytes(accelerator) if state_bytes and accelerator != "cpu" else 0
    if not device_bytes:
        return None
    static_bytes = _STATIC_FRACTION * settings.resolved_memory_share * device_bytes * settings.tensor_parallel
    return max(1, int((static_bytes - shape.parameters * value_bytes) / state_bytes))
