"""A server teacher's top-k log-probabilities, which stand in for hidden states and an lm_head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlctl.engine.inference.servers.backend import ScoredToken

_NO_TOKEN = 2**24  # float32 holds every id below it


def pack(positions: Sequence[ScoredToken], width: int) -> Tensor:
    """Make a row for each position: `width` token ids, and then their log-probabilities."""
    padding = [(_NO_TOKEN, -torch.inf)]
    rows = [list(top.items()) + padding * (width - len(top)) for _, top in positions]
    return torch.tensor(rows, dtype=torch.float32).transpose(1, 2).flatten(1)


class TopTokensHead:
    """Turns packed rows into logits. The other tokens share the remaining probability evenly, so each is
    less likely than any of the top k."""

    def to(self, device: torch.device) -> "TopTokensHead":
        return self

    def logits(self, states: Tensor, real_tokens: int) -> Tensor:
        ids, logprobs = states.chunk(2, 1)
        known = ids < real_tokens
        remaining = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-20)
        other_logprob = (remaining / (real_tokens - known.sum(1, keepdim=True)).clamp(min=1)).log()
        logits = other_logprob.repeat(1, real_tokens + 1)  # the last column takes the padding
        return logits.scatter_(1, ids.long().clamp(max=real_tokens), logprobs)[:, :real_tokens]
