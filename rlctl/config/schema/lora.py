"""The `[lora]` table."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import Count, Sources, Table


class Lora(Table):
    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """Train a LoRA adapter of this rank, and freeze the model. With 0, all weights are trained."""
    alpha: Count = 32
    """The adapter's product is multiplied by `alpha / rank`."""
    targets: Sources = []
    """The layers to adapt, by the ends of their names, such as `["q_proj", "v_proj"]`. The default is every
    linear layer but the output layer."""
