"""Tries the user's functions at `check`, before a run is queued."""

import inspect
from pathlib import Path

import torch

from rlctl.config.schema.plugin import Plugin
from rlctl.engine.algorithms.plugins.functions import (
    ARGUMENTS,
    PluginEstimator,
    PluginFunction,
    PluginSurrogate,
    load_functions,
)
from rlctl.errors import BadInput


def try_plugin(plugin: Plugin, code: Path, group_size: int) -> None:
    """Call an advantage and a loss on made-up numbers. A step needs a model, so it is only loaded."""
    functions = load_functions(plugin, code)
    taken: set[str] = set()
    for function in functions.values():
        with function.reporting_errors():
            arguments = function.arguments(dict.fromkeys(ARGUMENTS[function.kind]))
            inspect.signature(function.load()).bind(**arguments)
        taken |= arguments.keys()
        if inspect.iscoroutinefunction(function.load()) != (function.kind == "step"):
            raise function.error(
                f"it should be defined with `{'async def' if function.kind == 'step' else 'def'}`"
            )
    for name in plugin.kwargs:
        if any(name in ARGUMENTS[kind] for kind in functions):
            raise BadInput("plugin.kwargs", f"rlctl gives {name!r} itself", "Choose another name.")
        if name not in taken:
            raise BadInput("plugin.kwargs", f"no function takes {name!r:.80}", "Fix its name, or remove it.")
    if "advantage" in functions:
        _try_advantage(functions["advantage"], group_size)
    if "loss" in functions:
        _try_loss(functions["loss"])


def _try_advantage(function: PluginFunction, size: int) -> None:
    """Try a group of varied rewards, and a group of equal rewards, whose deviation is 0."""
    group = [torch.tensor([0.0] * (1 + n % 3) + [n % 2], dtype=torch.float64) for n in range(size)]
    PluginEstimator(function, size)([group, group[:1] * size])


def _try_loss(function: PluginFunction) -> None:
    logprobs = torch.linspace(-2, -0.1, 5, requires_grad=True)
    entropy = torch.linspace(0.2, 1, 5, requires_grad=True)
    arrays = {
        "sampler_logprob": logprobs.detach(),
        "advantage": torch.tensor([1.0, 1.0, -1.0, -1.0, -1.0]),
        "sequence": torch.tensor([0, 0, 1, 1, 1]),
    }
    losses, _ = PluginSurrogate(function)(logprobs, logprobs.detach(), entropy, arrays)
    with function.reporting_errors():
        losses.sum().backward()
