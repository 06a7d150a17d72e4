"""Loads the user's functions, calls them by keyword, and checks what they return."""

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
    "loss": (
        "logprobs",
        "old_logprobs",
        "sampler_logprobs",
        "advantages",
        "entropy",
        "sequence",
        "staleness_steps",
    ),
    "step": ("run",),
}
"""The arguments that each kind of function may take, besides `plugin.kwargs`."""

_load_module = cache(user_code.load)  # once in each process, however many functions come from it


@dataclass(frozen=True)
class PluginFunction:
    """One of the user's functions. It holds only names, so it can be sent to the train workers."""

    kind: str
    name: str
    copy: Path
    """The run's copy of the file, which is the one that is executed."""
    original: Path
    kwargs: dict[str, Any]

    def load(self) -> Any:
        return user_code.get_callable(_load_module(self.copy), self.name)

    def arguments(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return user_code.accepted(self.load(), {**offered, **self.kwargs})

    def __call__(self, **offered: Any) -> Any:
        with self.reporting_errors():
            return self.load()(**self.arguments(offered))

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Turn the user's exceptions into `BadInput`. OOMs and device faults pass, since they are retried."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and (is_out_of_memory(error) or is_device_fault(error)):
                raise
            raise self.error(user_code.format_user_error(error)) from None

    def metric_name(self, name: object) -> str:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.+/-]{1,64}", name):
            raise self.error(f"{name!r:.80} is no name for a metric: use up to 64 letters, digits and ._+/-")
        return f"plugin/{name}"

    def error(self, cause: str) -> BadInput:
        """Build an error that names the user's own file, and not the run's copy."""
        return BadInput(
            f"plugin.{self.kind} ({self.original})",
            cause.replace(str(self.copy.parent), str(self.original.parent)),
            f"Fix {self.name}. It may take {', '.join(ARGUMENTS[self.kind])} and plugin.kwargs, by name. "
            "For a run that has begun: `rlctl resume RUN --reload-code`.",
        )


def load_functions(plugin: Plugin, code: Path) -> dict[str, PluginFunction]:
    """Return the functions that the recipe names, by kind. `code` is the run's copy of the user's files."""
    if not plugin.path:
        return {}
    _load_module.cache_clear()  # after a train worker is replaced, the plug-in starts as in a new attempt
    copy = copy_of("plugin", plugin.path, code)
    return {
        kind: PluginFunction(kind, getattr(plugin, kind), copy, Path(plugin.path), plugin.kwargs)
        for kind in ARGUMENTS
        if getattr(plugin, kind)
    }


@dataclass(frozen=True)
class PluginEstimator:
    """Replaces the advantage estimator: maps groups of token rewards to an advantage for each completion."""

    function: PluginFunction
    group_size: int

    def __call__(self, groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [advantage for group in groups for advantage in self._within_group(group)]

    def _within_group(self, group: Sequence[Tensor]) -> Tensor:
        if len(group) == 1 < self.group_size:  # the other rewards failed, and one number has no deviation
            return torch.zeros(1, dtype=torch.float64)
        rewards = torch.stack([token_rewards.sum() for token_rewards in group])
        lengths = torch.tensor([len(token_rewards) for token_rewards in group])
        result = self.function(rewards=rewards.clone(), lengths=lengths)
        with self.function.reporting_errors():
            advantages = torch.as_tensor(result, dtype=torch.float64).detach()
        if advantages.shape != rewards.shape or not advantages.isfinite().all():
            raise self.function.error(
                f"for the rewards {rewards.tolist()!s:.200} it returned {advantages.tolist()!s:.200}, "
                "and not a finite number for each"
            )
        return advantages


@dataclass(frozen=True)
class PluginSurrogate:
    """Replaces `algorithm.loss` in the policy loss."""

    function: PluginFunction

    @property
    def corrects_for_sampler(self) -> bool:
        return "sampler_logprobs" in inspect.signature(self.function.load()).parameters

    def __call__(
        self, logprobs: Tensor, old_logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        result = self.function(  # with copies, since `-=` would change what the KL term and the metrics read
            logprobs=logprobs.clone(),
            old_logprobs=old_logprobs.clone(),
            sampler_logprobs=arrays["sampler_logprob"].clone(),
            advantages=arrays["advantage"].clone(),
            entropy=entropy.clone(),
            sequence=arrays["sequence"].clone(),
            staleness_steps=arrays.get("staleness", torch.zeros_like(old_logprobs)).clone(),
        )
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        for name, values in ({"loss": None} | outputs).items():
            if not isinstance(values, Tensor) or values.shape != logprobs.shape:
                got = f"has the shape {tuple(values.shape)}" if isinstance(values, Tensor) else "is no tensor"
                raise self.function.error(
                    f"its {name!r:.80} {got}, and should have one value for each token, like logprobs: "
                    "rlctl does the averaging"
                )
        losses = outputs.pop("loss")
        if logprobs.requires_grad and not losses.requires_grad:
            raise self.function.error(
                "its loss depends on neither logprobs nor entropy, so it has no gradient"
            )
        sums = {self.function.metric_name(name): values.detach().sum() for name, values in outputs.items()}
        return losses, sums
