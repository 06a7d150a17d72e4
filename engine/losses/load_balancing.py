"""How evenly a mixture of experts spreads the sampled tokens: an auxiliary loss, and the experts' load."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlctl.engine.kernels.moe.inputs import Routing


def _chosen(routing: Routing, rows: Tensor) -> Tensor:
    """Return [rows, experts], with 1 where the router chose the expert."""
    experts = routing.experts.index_select(0, rows).long()
    return routing.logits.new_zeros(len(rows), routing.logits.shape[1]).scatter_(1, experts, 1.0)


def expert_load(routings: Sequence[Routing], rows: Tensor) -> Tensor:
    """Count the rows that each expert of each layer got."""
    return torch.stack([_chosen(routing, rows).sum(0) for routing in routings]).long()


def imbalance(
    routings: Sequence[Routing],
    rows: Tensor,
    sequence: Tensor,
    sequences: int,
    total: Callable[[Tensor], Tensor] = torch.clone,
) -> Tensor:
    """Return each row's term of the Switch Transformer loss, averaged over the layers. Even routing gives 1.

    The term is `experts * sum(load * probability)`, where `load` is each expert's share of the row's own
    sequence. A share of the micro-batch would make the gradient depend on how a step is split. If other ranks
    have some of a sequence's rows, `total` sums over those ranks.
    """
    terms = []
    for routing in routings:
        chosen = _chosen(routing, rows)
        counts = total(chosen.new_zeros(sequences, chosen.shape[1]).index_add_(0, sequence, chosen))
        load = (counts / counts.sum(1, keepdim=True)).index_select(0, sequence)
        probabilities = routing.logits.index_select(0, rows).softmax(1)
        terms.append(chosen.shape[1] * (load * probabilities).sum(1))
    return torch.stack(terms).mean(0)
