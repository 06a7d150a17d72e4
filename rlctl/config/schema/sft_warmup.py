"""The `[priming]` table: an SFT warm-up in a run's first steps."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import (
    Count,
    Positive,
    Sources,
    Table,
)


class SftWarmup(Table):
    data: Sources = []
    """Rows with replies, as for `sft`, that teach a format in the run's first steps."""
    steps: Count = 20
    """They count among `train.steps`. The last is evaluated and saved, and gives the KL reference. The
    optimizer then starts anew."""
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = 8
    """Examples in one of those steps."""
    lr: Positive = 1e-5
    """Their learning rate, which falls linearly."""
