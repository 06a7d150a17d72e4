"""The `exact` reward."""

from typing import Literal

from rlctl.rewards.base import FunctionReward


class ExactReward(FunctionReward):
    """1 if the reply, less its thinking and surrounding white space, is the row's answer."""

    type: Literal["exact"]
    ignore_case: bool = False
    """Treat upper and lower case alike."""
