"""Ulysses sequence parallelism: around each mixer, the ranks trade their share of rows for a share of heads.

No head reads another head, and the kernels are batch-invariant, so the result has a single rank's bits.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rlctl.engine.kernels.attention import AttentionSettings
from rlctl.engine.kernels.delta_net.inputs import DeltaNetWeights
from rlctl.engine.models.layers.context import MixerBackend
from rlctl.engine.parallel.collectives import exchange

Fields = Sequence[tuple[int, int]]
"""The consecutive fields of a row, such as queries, keys and values: the heads of each, and their width."""


class UlyssesBackend:
    """Lets a backend for all rows of a micro-batch serve a rank that holds an equal share of those rows."""

    def __init__(self, backend: MixerBackend, group: dist.ProcessGroup) -> None:
        self._backend, self._group = backend, group
        self._rank, self._ranks = group.rank(), group.size()

    def attention(self, layer: int, qkv: Tensor, settings: AttentionSettings) -> Tensor:
        kv_heads, head_dim, sinks = settings.kv_heads, qkv.shape[2], settings.sinks
        heads = qkv.shape[1] - 2 * kv_heads
        fields = [(heads, head_dim), (kv_heads, head_dim), (kv_heads, head_dim)]
        own = settings._replace(
            kv_heads=self._own_heads(kv_heads),
            sinks=None if sinks is None else self._own_columns(sinks[None], [(heads, 1)])[0],
        )
        qkv = self._to_heads(qkv.flatten(1), fields).unflatten(1, (-1, head_dim))
        out = self._backend.attention(layer, qkv, own)
        return self._to_rows(out.flatten(1)).view(-1, heads, head_dim)

    def delta_net(self, layer: int, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
        sizes = weights.sizes
        key, value = (sizes.key_heads, sizes.key_dim), (sizes.value_heads, sizes.value_dim)
        scalar = sizes.value_heads, 1
        own = weights._replace(
            conv=self._own_columns(weights.conv.T, [key, key, value]).T,
            a_log=self._own_columns(weights.a_log[None], [scalar])[0],
            dt_bias=self._own_columns(weights.dt_bias[None], [scalar])[0],
            key_heads=self._own_heads(sizes.key_heads),
        )
        projected = self._to_heads(projected, [key, key, value, value, scalar, scalar])
        return self._to_rows(self._backend.delta_net(layer, projected, own))

    def _own_heads(self, heads: int) -> int:
        """Key and value heads that the ranks cannot divide are repeated until the ranks can."""
        return math.lcm(heads, self._ranks) // self._ranks

    def _by_rank(self, rows: Tensor, fields: Fields) -> Tensor:
        """Return [ranks, rows, width], with each rank's heads of every field."""
        blocks = []
        columns = rows.split([heads * width for heads, width in fields], 1)
        for field, (heads, width) in zip(columns, fields, strict=True):
            repeats = self._own_heads(heads) * self._ranks // heads
            repeated = field.unflatten(1, (heads, 1, width)).expand(-1, -1, repeats, -1)
            blocks.append(repeated.reshape(len(rows), self._ranks, -1).transpose(0, 1))
        return torch.cat(blocks, 2)

    def _own_columns(self, parameter: Tensor, fields: Fields) -> Tensor:
        return self._by_rank(parameter, fields)[self._rank]

    def _to_heads(self, rows: Tensor, fields: Fields) -> Tensor:
        """Turn this rank's rows of all heads into all rows of this rank's heads."""
        return exchange(self._by_rank(rows, fields), self._group).flatten(0, 1)

    def _to_rows(self, heads: Tensor) -> Tensor:
        """Turn all rows of this rank's heads into this rank's rows of all heads."""
        return exchange(heads.unflatten(0, (self._ranks, -1)), self._group).transpose(0, 1).flatten(1)
