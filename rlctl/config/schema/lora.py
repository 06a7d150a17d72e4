"""The `[lora]` table."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import Count, Table, TextList


class Lora(Table):
    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """The rank of a LoRA adapter, which is trained while the model stays frozen. With 0, all weights are
    trained."""
    alpha: Count = 32
    """LoRA's alpha. The adapter's output is scaled by `alpha / rank`."""
    targets: TextList = []
    """The layers to adapt, by the ends of their names, such as `["q_proj", "v_proj"]`. The default is every
    linear layer except `lm_head`, with the experts and the routers of a mixture of experts."""
