"""How logits become the distribution that tokens are sampled from. `[rollout]` and `[eval]` both set this."""

from typing import Annotated, NamedTuple

from pydantic import Field

TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1, le=2**24)]
MinP = Annotated[float, Field(ge=0, le=1)]


class Sampling(NamedTuple):
    """The settings apply in transformers' order: the temperature, top-k, top-p, and then min-p."""

    temperature: float = 1.0
    """0 is greedy, with log-probabilities at temperature 1."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def truncates(self) -> bool:
        """Whether some tokens of the vocabulary are left out of the distribution."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


UNMODIFIED = Sampling()
"""The model's own distribution."""
