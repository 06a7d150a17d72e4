"""The `classifier` and `process` rewards, which a reward model computes."""

from typing import Literal

from rlctl.fields import Text, Whole
from rlctl.rewards.base import RewardSettings


class ModelReward(RewardSettings):
    """One that a model gives, on a worker's device."""

    path: Text
    """A folder or a hub name."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    devices_per_node: Whole = 0
    """Devices of its own on each node, each with a whole copy. With 0, every trainer holds one."""


class ClassifierReward(ModelReward):
    """What a sequence classifier says of the conversation: its one logit, or the probability of a label."""

    type: Literal["classifier"]
    label: Text | None = None
    """The label's name in the model's configuration. Needed if it has several."""


class ProcessReward(ModelReward):
    """How likely each step of the reply is to be right, by a model in Qwen2.5-Math-PRM's format."""

    type: Literal["process"]
    separator: Text = "\n\n"
    """What stands between two steps of a reply."""
    marker: Text = "<extra_0>"
    """The token that the model reads after each step."""
    reduce: Literal["min", "mean", "product", "last"] = "min"
    """How the steps' scores become one."""
