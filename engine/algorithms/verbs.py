"""What an algorithm is written in: sample, reward, score and train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from rlctl.engine.data.prompts import Prompt
from rlctl.engine.rewards.graders import Score
from rlctl.engine.trajectory import Floats, Request, Trajectory
from rlctl.recipe import Recipe


class Loss(Protocol):
    """Runs on the trainers, on one micro-batch's sampled tokens."""

    @property
    def temperature(self) -> float: ...

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Named sums over the tokens. The one named `loss` is differentiated."""


@dataclass(frozen=True)
class Update:
    """One optimizer step. It was not applied if `grad_norm` is not finite."""

    grad_norm: float
    sums: dict[str, float]
    logprobs: list[Floats]
    """From the training forward pass, before the update."""


class Verbs(Protocol):
    async def sample(self, request: Request) -> Trajectory:
        """One reply, with the arrays `sampler_logprob` and `entropy`. Call it many times at once."""

    async def reward(self, prompt: Prompt, trajectory: Trajectory) -> Score:
        """What the recipe's rewards give one reply."""

    async def score(self, model: str, trajectories: Sequence[Trajectory], temperature: float) -> list[Floats]:
        """Log-probabilities of the sampled tokens under `policy` or `reference`."""

    async def train(self, trajectories: Sequence[Trajectory], loss: Loss, lr: float) -> Update:
        """One optimizer step."""


@dataclass
class Rollout:
    prompt: Prompt
    trajectory: Trajectory
    score: Score
    advantage: float | None = None
    """None if it was not trained on."""


@dataclass(frozen=True)
class Outcome:
    """What a step, or an evaluation, leaves for the record."""

    metrics: dict[str, float]
    groups: list[list[Rollout]]
    warnings: list[str] = field(default_factory=list)


class Algorithm(Protocol):
    state: dict[str, Any]
    """All that it remembers between steps, as JSON values. A checkpoint saves and restores it."""

    async def step(self, verbs: Verbs, recipe: Recipe, step: int) -> Outcome:
        """`recipe` has the live edits that are in force at this step."""
