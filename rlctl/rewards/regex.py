"""The `regex` reward."""

import re
from typing import Literal, Self

from pydantic import model_validator

from rlctl.errors import BadInput
from rlctl.fields import Text
from rlctl.rewards.base import FunctionReward


class RegexReward(FunctionReward):
    """1 if a regular expression is found in the reply."""

    type: Literal["regex"]
    pattern: Text
    """In Python's syntax; a dot also matches a line break."""
    match_answer: bool = False
    """Also require that the last match outside the thinking (its first group, if it has one) is the row's
    answer."""

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        try:
            re.compile(self.pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise BadInput(
                f"reward pattern {self.pattern!r:.80}", str(error), "Use Python's syntax."
            ) from None
        return self
