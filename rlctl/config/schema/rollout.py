"""The `[rollout]` table."""

from typing import Annotated, Literal

from pydantic import Field

from rlctl.config.schema.engine import Engine
from rlctl.fields import (
    Auto,
    Count,
    Text,
)


class Rollout(Engine):
    prompts_per_step: Count = 32
    """Prompts in one step. For `rft`, how many are sampled, and then cached, at a time."""
    samples_per_prompt: Count = 8
    """Replies to each prompt: the size of a group."""
    max_response_tokens: Count = 1024
    """A reply is cut here, and counted as truncated. With tools, it covers all turns and their results."""
    temperature: Annotated[float, Field(ge=1e-3)] = 1.0
    """Logits are divided by this, in the sampler and the trainer alike."""
    max_batch_size: Count = 512
    """The most replies that one device decodes at once."""
    true_on_policy: Auto | bool = "auto"
    """The sampler's log-probabilities are the trainer's, bit for bit. `auto` is on where that costs under
    5%. `true` is refused where it cannot hold, and fails the run at any gap. `false` is the fastest."""
    max_staleness_steps: Annotated[int, Field(ge=0, le=64)] = 0
    """Sample this many steps ahead of training, so that the two overlap. No token is trained on more than
    this many steps late. It needs `devices_per_node`."""
    speculation: Literal["none", "ngram", "eagle3"] = "none"
    """How a server guesses tokens ahead, to check several at once."""
    draft_model: Text | None = None
    """For `eagle3`, the folder or hub name of the model that guesses."""
    draft_tokens: Annotated[int, Field(ge=1, le=64)] = 3
    """How many tokens are guessed at a time."""
    deterministic: bool = False
    """SGLang's deterministic mode, in which a reply depends on its seed and not on its batch."""
    weight_transfer: Literal["memory", "storage"] = "memory"
    """How new weights reach a server: through its node's memory, or through the run's folder."""
    bucket_mib: Annotated[int, Field(ge=1, le=2**16)] = 512
    """New weights travel in buckets of this size. A larger tensor goes alone. An OOM in weight sync
    lowers the size."""
