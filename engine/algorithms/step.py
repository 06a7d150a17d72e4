"""The input and the output of an algorithm's step."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Groups
from rlctl.engine.algorithms.reward_errors import RewardErrors
from rlctl.errors import RlctlError

Settings = TypeVar("Settings", bound=AlgorithmSettings, covariant=True)


@dataclass(frozen=True)
class Step(Generic[Settings]):
    number: int
    """Steps count from 1, and include those of the SFT warm-up."""
    recipe: Recipe
    """The recipe with the live edits that are in force at this step."""
    settings: Settings
    """`recipe.algorithm`, typed as the algorithm's own settings."""


@dataclass(frozen=True)
class StepOutput:
    """What the driver records of a step or an evaluation."""

    metrics: dict[str, float]
    groups: Groups
    errors: RewardErrors = field(default_factory=RewardErrors)
    score: float | None = None
    """An evaluation's score, by which checkpoints are ranked. Higher is better."""


class StepFailed(RlctlError):
    """A step cannot go on. The driver still records its samples, because they show the reason."""

    def __init__(self, place: str, cause: str, fix: str, output: StepOutput) -> None:
        super().__init__(place, cause, fix)
        self.output = output
