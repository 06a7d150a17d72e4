"""The `python` reward."""

from typing import Any, Literal

from rlctl.fields import FilePath, Text
from rlctl.rewards.base import FunctionReward
from rlctl.rewards.types import RewardFunction


class PythonReward(FunctionReward):
    """Your own function, in the signature of verl or of TRL."""

    type: Literal["python"]
    path: FilePath
    """The Python file."""
    function: Text = "compute_score"
    """The function's name. If `path` is a package's `__init__.py`, it may be a dotted path from the package's
    name, such as `my_lib.rewards.correct`."""
    kwargs: dict[str, Any] = {}
    """Extra keyword arguments for the function."""

    runs_user_code = True
    gives_feedback = True
    may_check_answer = True
    max_value = None

    def build(self, max_response_tokens: int) -> RewardFunction:
        from rlctl.rewards.user_function import UserFunction

        return UserFunction(self.model_dump())
