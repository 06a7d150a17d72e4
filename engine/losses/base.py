"""What a loss is given, and what an optimizer step returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from rlctl.engine.common.trajectory import Floats
from rlctl.engine.losses.divergences import Comparison


class Loss(Protocol):
    """Runs on the trainers, on one micro-batch's sampled tokens."""

    @property
    def temperature(self) -> float: ...

    @property
    def comparison(self) -> Comparison | None:
        """With one, each trajectory's teacher adds the arrays `divergence` and `teacher_logprob`."""

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Named sums over the tokens. The one named `loss` is differentiated."""


@dataclass(frozen=True)
class Update:
    """One optimizer step. It was not applied if `grad_norm` is not finite."""

    grad_norm: float
    sums: dict[str, float]
    logprobs: list[Floats]
    """From the training forward pass, before the update."""
    arrays: dict[str, list[Floats]] = field(default_factory=dict)
    """Those that a comparison added."""
