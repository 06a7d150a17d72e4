"""Top-k, top-p and min-p sampling. Each keeps the logits of a row from some cutoff upwards.

Tokens with equal logits are kept or left out together, so the result does not depend on their order.
"""

import numpy as np
import torch
from torch import Tensor


@torch.no_grad()
def lowest_kept_logits(logits: Tensor, settings: Tensor) -> Tensor:
    """Return each row's cutoff in float32, which is -inf if the row keeps every token.

    `settings` has the fields of `Sampling` for each row. A greedy row keeps every token.
    """
    if logits.is_cuda:
        from rlctl.engine.kernels import triton_truncation

        return triton_truncation.lowest_kept_logits(logits.contiguous(), settings.contiguous())
    temperature, top_k, top_p, min_p = settings.T[:, :, None]
    ordered, last = _descending(logits.float()), logits.shape[1] - 1
    by_rank = ordered.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
    scaled = (ordered / temperature).masked_fill_(ordered < by_rank, -torch.inf)
    tokens_before = (scaled.softmax(1).cumsum(1) < top_p).sum(1, keepdim=True)
    by_mass = ordered.gather(1, torch.where(top_p < 1, tokens_before, last).clamp(max=last))
    by_ratio = ordered[:, :1] + temperature * min_p.log()
    cutoffs = torch.maximum(torch.maximum(by_rank, by_mass), by_ratio)
    return torch.where(temperature > 0, cutoffs, -torch.inf)[:, 0]


def _descending(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # torch also sorts the indices, which takes 20 times as long
        return torch.from_numpy(np.sort(logits.detach().numpy())).flip(1)
    return logits.sort(descending=True).values
