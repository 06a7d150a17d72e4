"""The `[rollout]` table."""

from typing import Annotated, Literal

from pydantic import Field

from rlctl.config.schema.engine import Engine
from rlctl.config.schema.sampling import MinP, Sampling, TopK, TopP
from rlctl.fields import Auto, Count, LoneStringAsList, ModelPath

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64), LoneStringAsList
]


class Rollout(Engine):
    prompts_per_step: Count = 32
    """The number of prompts in one step. For `rft`, the number that are sampled and cached at a time."""
    samples_per_prompt: Count = 8
    """The number of completions for each prompt: the group size."""
    max_response_tokens: Count = 1024
    """The longest completion. A completion that reaches this limit is cut off, and counted as truncated. With
    tools, the limit covers all turns and tool results."""
    temperature: Annotated[float, Field(ge=1e-3)] = 1.0
    """The sampling temperature. The trainer divides its logits by the same value."""
    top_k: TopK = 0
    """Sample only among this many of the likeliest tokens. 0 and -1 keep all tokens."""
    top_p: TopP = 1.0
    """Sample only among the fewest likeliest tokens that have this much probability together."""
    min_p: MinP = 0.0
    """Sample only among the tokens that have at least this share of the likeliest token's probability."""
    stop: StopStrings = []
    """Stop strings. A completion ends with the token that completes one of them, and that token is trained
    on."""
    max_batch_size: Count = 512
    """The most completions that one device decodes at once."""
    true_on_policy: Auto | bool = "auto"
    """Whether the sampler's log-probabilities equal the trainer's, bit for bit. `auto` turns this on where it
    costs under 5%, for an agent, and with `top_k`, `top_p` or `min_p`. `true` is refused where it cannot
    hold, and fails the run at any gap. `false` is the fastest."""
    max_staleness_steps: Annotated[int, Field(ge=0, le=64)] = 0
    """For asynchronous training, how many steps generation may run ahead of training. No token is trained on
    more than this many steps after it was sampled. This needs `devices_per_node`."""
    speculation: Literal["auto", "none", "ngram", "eagle3"] = "auto"
    """The speculative decoding method. In the native sampler it changes no result, and `auto` takes n-gram
    drafts while they pay. For a server, `auto` is `none`."""
    draft_model: ModelPath | None = None
    """For `eagle3`, the folder or hub name of the draft model."""
    draft_tokens: Annotated[int, Field(ge=1, le=64)] = 3
    """The number of draft tokens in each step of `ngram` or `eagle3`."""
    deterministic: bool = False
    """Whether SGLang runs in its deterministic mode, in which a completion depends on its seed and not on its
    batch."""
    weight_transfer: Literal["memory", "storage"] = "memory"
    """How weight sync reaches a server: through the memory of its node, or through the run's folder."""
    bucket_mib: Annotated[int, Field(ge=1, le=2**16)] = 512
    """The size of the buckets in which weights are synced. A larger tensor gets a bucket of its own. An OOM
    in weight sync lowers the size."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p, self.min_p)

    @property
    def scored_sampling(self) -> Sampling:
        """The distribution that the sampler's log-probabilities are of, and that the trainer scores under.

        SGLang reports log-probabilities from before truncation.
        """
        return Sampling(self.temperature) if self.engine == "sglang" else self.sampling

    @property
    def always_drafts(self) -> bool:
        return self.speculation in ("ngram", "eagle3")
