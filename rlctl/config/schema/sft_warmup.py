"""The `[priming]` table: an SFT warm-up in a run's first steps."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import Count, DataPaths, Positive, Table


class SftWarmup(Table):
    data: DataPaths = []
    """The data for an SFT warm-up, which teaches a format in the run's first steps. The rows have
    completions, as for `sft`."""
    steps: Count = 20
    """The number of warm-up steps, which count towards `train.steps`. The model is evaluated and saved after
    the last of them, and becomes the KL reference. The optimizer is then reset."""
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = 8
    """The number of examples in one warm-up step."""
    lr: Positive = 1e-5
    """The learning rate of the warm-up, which decays linearly."""
