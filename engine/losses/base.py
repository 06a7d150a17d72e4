"""The interface of a loss, and the result of an optimizer step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Floats
from rlctl.engine.losses.divergences import Comparison

BALANCING_LOSS = "moe/balancing_loss"
"""The name of the load-balancing loss among an update's sums. Like `loss`, it is already a weighted mean."""


class Loss(Protocol):
    """A loss runs on the train workers, on one micro-batch's sampled tokens."""

    @property
    def sampling(self) -> Sampling:
        """The distribution under which the trainer scores the tokens."""

    @property
    def comparison(self) -> Comparison | None:
        """The distillation divergence, if any. The trainer then adds `divergence` and `teacher_logprob`."""

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return named sums over the tokens. `loss` is differentiated; the others are logged per token.

        Each array has a value for each token. `sequence` numbers the completions, and `weight` is the token's
        share of the mini-batch. The rest are from `Rollout.add_arrays`, such as `sampler_logprob`.
        """


@dataclass(frozen=True)
class Update:
    """One optimizer step. It was not applied if `grad_norm` is not finite."""

    grad_norm: float
    sums: dict[str, float]
    logprobs: list[Floats]
    """The log-probabilities from the training forward pass, before the update."""
    arrays: dict[str, list[Floats]] = field(default_factory=dict)
    """The per-token arrays that the loss's `comparison` added."""
    expert_load: NDArray[np.int64] | None = None
    """For a mixture of experts, how many trained tokens each expert of each layer got."""


def total_expert_load(updates: Iterable[Update]) -> NDArray[np.int64] | None:
    loads = [update.expert_load for update in updates if update.expert_load is not None]
    return np.stack(loads).sum(0) if loads else None
