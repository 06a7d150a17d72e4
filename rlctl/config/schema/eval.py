"""The `[eval]` table."""

from typing import Annotated

from pydantic import Field

from rlctl.config.schema.sampling import MinP, TopK, TopP
from rlctl.fields import Count, NonNegative, Table, TextList


class Eval(Table):
    every_steps: Count = 20
    """The number of steps between evaluations. Evaluation also runs before the first step and after the
    last."""
    samples_per_prompt: Annotated[int, Field(ge=1, le=4096)] = 1
    """The number of completions for each prompt, which is also the largest k of pass@k."""
    temperature: NonNegative | None = None
    """The sampling temperature for evaluation. 0 is greedy. The default is `rollout.temperature`."""
    top_k: TopK | None = None
    """Top-k sampling for evaluation. The default is `rollout.top_k`."""
    top_p: TopP | None = None
    """Top-p sampling for evaluation. The default is `rollout.top_p`."""
    min_p: MinP | None = None
    """Min-p sampling for evaluation. The default is `rollout.min_p`."""
    max_response_tokens: Count | None = None
    """The longest completion in evaluation. The default is `rollout.max_response_tokens`."""
    max_prompts: Count | None = None
    """Evaluate only this many rows, or this many of each named set. The sample is spread over all files, and
    is the same for every seed. In a run with no data file, this is the number of held-out tasks that its
    environment or agent makes."""
    pass_score: float = 1.0
    """For pass@k and the majority vote, a completion passes if the first reward gives it at least this score.
    `rft` and `sdpo` also select completions by this score."""
    group_by: TextList = []
    """A column, or a list of columns. Metrics are also reported for each value of such a column, which may
    have at most 200 values."""

    @property
    def pass_at_ks(self) -> list[int]:
        """Each k for which pass@k is reported: the powers of two, and the number of completions."""
        samples = self.samples_per_prompt
        return sorted({samples, *(2**power for power in range(samples.bit_length()))})
