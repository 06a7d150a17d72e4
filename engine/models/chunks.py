"""A row-wise function run a chunk of rows at a time, and run again for the backward pass.

`torch.utils.checkpoint` on each chunk gives the same values, but keeps a few small objects for each. glibc
puts those into the blocks that the chunk's logits have just left, so that the next chunk's no longer fit:
the heap then grows by 2 MB a token, with Qwen's vocabulary. Here nothing that a chunk allocates outlives it.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

Chunked = Callable[[int, Tensor], tuple[Tensor, ...]]
"""From a chunk's number and its rows to columns, which each have a value for each row."""


def in_chunks(
    function: Chunked, rows: Tensor, sizes: Sequence[int], parameters: Iterable[Tensor]
) -> tuple[Tensor, ...]:
    """`parameters` are all that the function reads, besides the rows, that may need a gradient."""
    places = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    trained = [one for one in parameters if one.requires_grad]
    return _Chunks.apply(function, places, torch.is_grad_enabled(), rows, *trained)  # type: ignore[no-untyped-call, no-any-return]


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Chunked, places: list[slice], training: bool, rows: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows)
        ctx.function, ctx.places, ctx.parameters = function, places, parameters
        columns: list[Tensor] = []
        for number, place in enumerate(places):
            with torch.set_grad_enabled(training):  # which can decide on the kernels
                values = [one.detach() for one in function(number, rows[place].detach())]
            columns = columns or [one.new_empty(len(rows)) for one in values]
            for column, value in zip(columns, values, strict=True):
                column[place] = value
        return tuple(columns)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        by_rows, *by_parameters = map(torch.zeros_like, (rows, *ctx.parameters))

        def add(number: int, place: slice) -> None:
            with torch.enable_grad():
                values = ctx.function(number, chunk := rows[place].detach().requires_grad_())
            used = [
                (value, gradient[place])
                for value, gradient in zip(values, gradients, strict=True)
                if gradient is not None and value.requires_grad
            ]
            outputs, weights = zip(*used, strict=True)
            found = torch.autograd.grad(outputs, (chunk, *ctx.parameters), weights)
            for total, part in zip((by_rows[place], *by_parameters), found, strict=True):
                total.add_(part)

        for chunk in enumerate(ctx.places):
            add(*chunk)
        return None, None, None, by_rows, *by_parameters
