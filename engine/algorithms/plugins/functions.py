"""Loading the user's functions, calling them by keyword, and checking what they return."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlctl.config.schema.plugin import Plugin
from rlctl.engine.common.device_errors import is_device_fault, is_out_of_memory
from rlctl.errors import BadInput
from rlctl.run.code import copy_of
from rlctl.system import user_code

ARGUMENTS = {
    "advantage": ("rewards", "lengths"),
    "loss": ("logprobs", "old_logprobs", "sampler_logprobs", "advantages", "entropy", "sequence"),
    "step": ("run",),
}
"""What each kind of function may take, besides `plugin.kwargs`."""

_module = cache(user_code.load)  # once in each process, however many functions come from it


@dataclass(frozen=True)
class PluginFunction:
    """One of the user's functions. It holds only names, so it can be sent to the trainers."""

    kind: str
    name: str
    copy: Path
    """The run's own, which is the one that is run."""
    original: Path
    kwargs: dict[str, Any]

    def load(self) -> Any:
        return user_code.take(_module(self.copy), self.name)

    def arguments(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return user_code.accepted(self.load(), {**offered, **self.kwargs})

    def __call__(self, **offered: Any) -> Any:
        with self.reporting_errors():
            return self.load()(**self.arguments(offered))

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """What the user's code raises becomes a message. The device's faults pass, since they are retried."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and (is_out_of_memory(error) or is_device_fault(error)):
                raise
            raise self.error(user_code.blame(error)) from None

    def metric_name(self, name: object) -> str:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.+/-]{1,64}", name):
            raise self.error(f"{name!r:.80} is no name for a metric: use up to 64 letters, digits and ._+/-")
        return f"plugin/{name}"

    def error(self, cause: str) -> BadInput:
        """Speaks of the user's own file, not of the run's copy."""
        return BadInput(
            f"plugin.{self.kind} ({self.original})",
            cause.replace(str(self.copy.parent), str(self.original.parent)),
            f"Mend {self.name}. It may take {', '.join(ARGUMENTS[self.kind])} and plugin.kwargs, by name. "
            "For a run that has begun: `rlctl resume RUN --reload-code`.",
        )


def load_functions(settings: Plugin, code: Path) -> dict[str, PluginFunction]:
    """Those that the recipe names, by kind. `code` is the run's copy of the user's files."""
    if not settings.path:
        return {}
    _module.cache_clear()  # after a train worker is replaced, the plug-in starts as in a new attempt
    copy, original = copy_of("plugin", settings.path, code), Path(settings.path)
    names = {kind: getattr(settings, kind) for kind in ARGUMENTS}
    return {
        kind: PluginFunction(kind, name, copy, original, settings.kwargs)
        for kind, name in names.items()
        if name
    }


def plugin_advantages(
    function: PluginFunction, size: int, groups: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    """From each reply's rewards, one for each token, to its advantage. A whole group has `size` replies."""
    found: list[Tensor] = []
    for group in groups:
        if len(group) == 1 < size:  # the others' rewards failed, and one number has no deviation
            found.append(torch.zeros((), dtype=torch.float64))
            continue
        rewards = torch.stack([reply.sum() for reply in group])
        lengths = torch.tensor([len(reply) for reply in group])
        result = function(rewards=rewards.clone(), lengths=lengths)
        with function.reporting_errors():
            values = torch.as_tensor(result, dtype=torch.float64).detach()
        if values.shape != rewards.shape or not values.isfinite().all():
            raise function.error(
                f"for the rewards {rewards.tolist()!s:.200} it returned {values.tolist()!s:.200}, "
                "and not a finite number for each"
            )
        found += values.unbind()
    return found


@dataclass(frozen=True)
class PluginSurrogate:
    """Takes the place of `algorithm.loss` in the policy loss."""

    function: PluginFunction

    @property
    def corrects_for_the_sampler(self) -> bool:
        return "sampler_logprobs" in inspect.signature(self.function.load()).parameters

    def __call__(
        self, logprobs: Tensor, old: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        result = self.function(  # with copies, since `-=` would change what the KL term and the metrics read
            logprobs=logprobs.clone(),
            old_logprobs=old.clone(),
            sampler_logprobs=arrays["sampler_logprob"].clone(),
            advantages=arrays["advantage"].clone(),
            entropy=entropy.clone(),
            sequence=arrays["sequence"].clone(),
        )
        named = dict(result) if isinstance(result, Mapping) else {"loss": result}
        for name, values in ({"loss": None} | named).items():
            if not isinstance(values, Tensor) or values.shape != logprobs.shape:
                got = f"has the shape {tuple(values.shape)}" if isinstance(values, Tensor) else "is no tensor"
                raise self.function.error(
                    f"its {name!r:.80} {got}, and should have one value for each token, like logprobs: "
                    "rlctl does the averaging"
                )
        losses = named.pop("loss")
        if logprobs.requires_grad and not losses.requires_grad:
            raise self.function.error(
                "its loss depends on neither logprobs nor entropy, so it has no gradient"
            )
        return losses, {
            self.function.metric_name(name): values.detach().sum() for name, values in named.items()
        }
