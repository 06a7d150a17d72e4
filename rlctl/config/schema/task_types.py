"""Self-play's task types. The command line imports this module without pydantic."""

from typing import Literal

TaskType = Literal["deduction", "abduction", "induction"]
