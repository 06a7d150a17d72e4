"""The `[lora]` table."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import Table, TextList


class Lora(Table):
    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """The rank of a LoRA adapter, which is trained while the model stays frozen. With 0, all weights are
    trained. If `model.path` is an adapter, the defaults of this table are that adapter's."""
    alpha: Annotated[float, Field(gt=0)] = 32.0
    """LoRA's alpha. The adapter's output is scaled by `alpha / rank`."""
    targets: TextList = []
    """The layers to adapt, by the ends of their names, such as `["q_proj", "v_proj"]`. The default is every
    linear layer except `lm_head`, with the experts and the routers of a mixture of experts."""
    rslora: bool = False
    """Whether to scale by `alpha / sqrt(rank)` instead, as rank-stabilized LoRA does."""
    rank_pattern: dict[str, Annotated[int, Field(ge=1, le=4096)]] = {}
    """Other ranks for some layers, by a regular expression for the end of their names, as in peft."""
    alpha_pattern: dict[str, Annotated[float, Field(gt=0)]] = {}
    """Other alphas for some layers, in the same way."""
