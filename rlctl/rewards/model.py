"""The `classifier` and `process` rewards. `engine/rewards/models.py` computes them with a reward model."""

from typing import Literal

from rlctl.fields import ModelPath, Text, Whole
from rlctl.rewards.base import RewardSettings, Scale


class ModelReward(RewardSettings):
    """A reward that a reward model computes on a worker's device."""

    path: ModelPath
    """The reward model: a folder or a hub name."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    devices_per_node: Whole = 0
    """The number of devices on each node that are dedicated to this model, each with a full copy. With 0,
    every train worker holds a copy."""

    needs_prompt = True
    has_trial_value = False
    max_value = None


class ClassifierReward(ModelReward):
    """A sequence classifier's output for the conversation: its single logit, or a label's probability."""

    type: Literal["classifier"]
    label: Text | None = None
    """The label's name in the model's configuration. It is required if the model has several labels."""

    @property
    def scale(self) -> Scale:  # type: ignore[override]
        return "probability" if self.label else "relative"


class ProcessReward(ModelReward):
    """The probability that each step is correct, by a process reward model in Qwen2.5-Math-PRM's format."""

    type: Literal["process"]
    separator: Text = "\n\n"
    """The text between two steps of a completion."""
    marker: Text = "<extra_0>"
    """The token that the model reads after each step."""
    reduce: Literal["min", "mean", "product", "last"] = "min"
    """How the steps' scores are reduced to one reward."""

    scale = "probability"
