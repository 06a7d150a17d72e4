"""The `[eval]` table."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import (
    Count,
    NonNegative,
    Sources,
    Table,
)


class Eval(Table):
    every_steps: Count = 20
    """Evaluation also runs before the first step and after the last."""
    samples_per_prompt: Annotated[int, Field(ge=1, le=4096)] = 1
    """Replies to each prompt, and the largest k of pass@k."""
    temperature: NonNegative | None = None
    """0 is greedy. The default is `rollout.temperature`."""
    max_prompts: Count | None = None
    """Score only this many rows: a sample spread over every file, the same for every seed."""
    pass_score: float = 1.0
    """For pass@k and the majority vote, a reply passes when the first reward gives it at least this.
    `rft` and `sdpo` also select by it."""
    group_by: Sources = []
    """A column, or a list of them. Figures are also given for each of a column's values, at most 200."""
