"""Dequantises gpt-oss's MXFP4 experts.

A row is stored in blocks of 32 four-bit floats (E2M1), two to a byte, and each block has a scale that is a
power of two (E8M0). Every product is exact in bfloat16. transformers' conversion gives the same values, but
takes 8 times as long on a CPU, which is ten minutes of one core for gpt-oss-20b.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

BLOCKS, SCALES = "_blocks", "_scales"
"""The suffixes of the two stored tensors that make a weight."""

_BLOCK_BYTES = 16
_EXPONENT_BIAS = 127
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def weight_shapes(stored: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """Return the dequantised shape of each weight whose blocks and scales are both stored, and agree."""
    shapes = {}
    for key, scales in stored.items():
        name = key.removesuffix(SCALES)
        if name != key and len(scales) == 3 and stored.get(name + BLOCKS) == [*scales, _BLOCK_BYTES]:
            experts, outputs, blocks = scales
            shapes[name] = [experts, blocks * _BLOCK_BYTES * 2, outputs]
    return shapes


def _values_by_byte() -> Tensor:
    """Return each byte's two bfloat16 values, the low four bits first, as one int32 for a single lookup."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.bfloat16)
    values = torch.cat([magnitudes, -magnitudes])
    codes = torch.arange(256)
    return torch.stack([values[codes % 16], values[codes // 16]], dim=1).view(torch.int32).flatten()


def dequantise(blocks: Tensor, scales: Tensor) -> Tensor:
    """Turn blocks of [experts, out, in / 32, 16] into a bfloat16 weight of [experts, in, out].

    It converts one expert at a time, so it needs little more memory than its result.
    """
    experts, outputs, row_blocks = scales.shape
    table = _values_by_byte()
    weight = torch.empty(experts, row_blocks * _BLOCK_BYTES * 2, outputs, dtype=torch.bfloat16)
    for expert in range(experts):
        values = table.index_select(0, blocks[expert].flatten().int()).view(torch.bfloat16)
        factors = torch.exp2(scales[expert].float() - _EXPONENT_BIAS).bfloat16()
        rows = values.view(outputs, row_blocks, -1).mul_(factors[..., None]).flatten(1)
        weight[expert].copy_(rows.T)
    return weight
