"""A server teacher's likeliest tokens, in the place of a native one's hidden states and output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlctl.engine.inference.servers.backend import Scored

_NO_TOKEN = 2**24  # float32 holds every id below it


def pack(positions: Sequence[Scored], width: int) -> Tensor:
    """A row for each position: so many ids, and then their log-probabilities."""
    rows = [
        [*one.likeliest.items(), *[(_NO_TOKEN, -torch.inf)] * (width - len(one.likeliest))]
        for one in positions
    ]
    return torch.tensor(rows, dtype=torch.float32).transpose(1, 2).flatten(1)


class Spread:
    """The other tokens share what is left evenly, so each is less likely than any of the likeliest."""

    def to(self, device: torch.device) -> "Spread":
        return self

    def logits(self, states: Tensor, real_tokens: int) -> Tensor:
        ids, logprobs = states.chunk(2, 1)
        known = ids < real_tokens
        left = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-20)
        each = (left / (real_tokens - known.sum(1, keepdim=True)).clamp(min=1)).log()
        logits = each.repeat(1, real_tokens + 1)  # the last takes what is no token
        return logits.scatter_(1, ids.long().clamp(max=real_tokens), logprobs)[:, :real_tokens]
