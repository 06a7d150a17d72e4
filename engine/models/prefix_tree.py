"""Computes a token once for all the sequences of a packed batch that are the same up to that token.

Packing shares a group's prompt. The tree also shares a system prompt between groups, and the first tokens of
completions that begin alike. The row-wise operations run on the tree's nodes, and the mixers on the packed
rows. That pays on a CPU, where the matmuls take far longer than the copies between the two layouts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rlctl.engine.kernels.attention import AttentionSettings
from rlctl.engine.kernels.delta_net.inputs import DeltaNetWeights
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.models.layers.context import MixerBackend

_ROOT = -1


class PrefixTree(NamedTuple):
    first_rows: Tensor
    """For each node, the first packed row that has it."""
    nodes: Tensor
    """The node of each packed row."""

    @classmethod
    def from_packing(cls, packing: Packing) -> "PrefixTree":
        tokens = packing.tokens.tolist()
        children: dict[tuple[int, int], int] = {}
        first_rows: list[int] = []
        nodes: list[int] = []
        for span in packing.spans:
            node = nodes[span.prompt_row + span.prefix_len - 1] if span.prefix_len else _ROOT
            for row in range(span.first_row, span.first_row + span.length):
                node = children.setdefault((node, tokens[row]), len(first_rows))
                if node == len(first_rows):
                    first_rows.append(row)
                nodes.append(node)
        return cls(torch.tensor(first_rows), torch.tensor(nodes))

    def to_rows(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.nodes)

    def to_nodes(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.first_rows)


class PrefixTreeBackend:
    """Lets a backend for packed rows serve a forward pass over the tree's nodes."""

    def __init__(self, backend: MixerBackend, tree: PrefixTree) -> None:
        self._backend, self._tree = backend, tree

    def attention(self, layer: int, qkv: Tensor, settings: AttentionSettings) -> Tensor:
        return self._tree.to_nodes(self._backend.attention(layer, self._tree.to_rows(qkv), settings))

    def delta_net(self, layer: int, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
        return self._tree.to_nodes(self._backend.delta_net(layer, self._tree.to_rows(projected), weights))
