"""The base classes of the reward types."""

from rlctl.fields import Name, Seconds, Table


class RewardSettings(Table):
    name: Name | None = None
    """The name of its metric, `reward/parts/NAME`. The default is its type."""
    weight: float = 1.0
    """Its weight in the sum of rewards."""
    finished_only: bool = False
    """A truncated completion gets this reward's worst value, usually 0, whatever it says."""


class FunctionReward(RewardSettings):
    """One that is computed in a reward process."""

    timeout_seconds: Seconds = 10.0
    """The deadline for one reply. The process is killed when it passes."""
