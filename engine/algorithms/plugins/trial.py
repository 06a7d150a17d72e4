"""Trying the user's functions before a run is queued."""

import inspect
from pathlib import Path

import torch

from rlctl.config.schema.plugin import Plugin
from rlctl.engine.algorithms.plugins.parts import OFFERED, OwnSurrogate, Part, advantages_by, parts
from rlctl.errors import BadInput


def try_plugin(settings: Plugin, code: Path, group_size: int) -> None:
    """An advantage and a loss are called on made-up numbers. A step needs a model, so it is only loaded."""
    named, taken = parts(settings, code), set[str]()
    for part in named.values():
        with part.blamed():
            arguments = part.arguments(dict.fromkeys(OFFERED[part.kind]))
            inspect.signature(part.function).bind(**arguments)
        taken |= arguments.keys()
        if inspect.iscoroutinefunction(part.function) != (part.kind == "step"):
            raise part.refusal(f"it should be defined with `{'async def' if part.kind == 'step' else 'def'}`")
    for name in settings.kwargs:
        if any(name in OFFERED[kind] for kind in named):
            raise BadInput("plugin.kwargs", f"rlctl gives {name!r} itself", "Choose another name.")
        if name not in taken:
            raise BadInput("plugin.kwargs", f"no function takes {name!r:.80}", "Mend its name, or remove it.")
    if "advantage" in named:
        _try_advantage(named["advantage"], group_size)
    if "loss" in named:
        _try_loss(named["loss"])


def _try_advantage(part: Part, size: int) -> None:
    """Also on a group of equal rewards, whose deviation is 0."""
    replies = [torch.tensor([0.0] * (1 + n % 3) + [n % 2], dtype=torch.float64) for n in range(size)]
    advantages_by(part, size, [replies, replies[:1] * size])


def _try_loss(part: Part) -> None:
    logprobs = torch.linspace(-2, -0.1, 5, requires_grad=True)
    entropy = torch.linspace(0.2, 1, 5, requires_grad=True)
    arrays = {
        "sampler_logprob": logprobs.detach(),
        "advantage": torch.tensor([1.0, 1.0, -1.0, -1.0, -1.0]),
        "sequence": torch.tensor([0, 0, 1, 1, 1]),
    }
    losses, _ = OwnSurrogate(part)(logprobs, logprobs.detach(), entropy, arrays)
    with part.blamed():
        losses.sum().backward()
