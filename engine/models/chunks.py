"""Runs a row-wise function a chunk of rows at a time, and recomputes each chunk in the backward pass.

`torch.utils.checkpoint` on each chunk gives the same values, but keeps a few small objects for each. glibc
puts those into the blocks that the chunk's logits have just left, so that the next chunk's no longer fit:
the heap then grows by 2 MB a token, with Qwen's vocabulary. Here nothing that a chunk allocates outlives it.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

ChunkFunction = Callable[[int, Tensor], tuple[Tensor, ...]]
"""Maps a chunk's index and its rows to outputs that each have one value for each row."""


def in_chunks(
    function: ChunkFunction, rows: Tensor, sizes: Sequence[int], parameters: Iterable[Tensor]
) -> tuple[Tensor, ...]:
    """Apply `function` to chunks of `rows`. `parameters` are its other inputs that may need a gradient."""
    slices = [slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return _Chunked.apply(function, slices, torch.is_grad_enabled(), rows, *trained)  # type: ignore[no-untyped-call, no-any-return]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: ChunkFunction, slices: list[slice], training: bool, rows: Tensor, *trained: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows)
        ctx.function, ctx.slices, ctx.trained = function, slices, trained
        outputs: list[Tensor] = []
        for index, chunk in enumerate(slices):
            with torch.set_grad_enabled(training):  # the grad mode can decide which kernels run
                values = [value.detach() for value in function(index, rows[chunk].detach())]
            outputs = outputs or [value.new_empty(len(rows)) for value in values]
            for output, value in zip(outputs, values, strict=True):
                output[chunk] = value
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        grad_rows = torch.zeros_like(rows)
        grad_trained = [torch.zeros_like(parameter) for parameter in ctx.trained]

        def add_gradients(index: int, chunk: slice) -> None:  # a function, so that its tensors are freed
            inputs = rows[chunk].detach().requires_grad_()
            with torch.enable_grad():
                values = ctx.function(index, inputs)
            used = [
                (value, grad_output[chunk])
                for value, grad_output in zip(values, grad_outputs, strict=True)
                if grad_output is not None and value.requires_grad
            ]
            outputs, directions = zip(*used, strict=True)
            gradients = torch.autograd.grad(outputs, (inputs, *ctx.trained), directions)
            for total, gradient in zip((grad_rows[chunk], *grad_trained), gradients, strict=True):
                total.add_(gradient)

        for index, chunk in enumerate(ctx.slices):
            add_gradients(index, chunk)
        return None, None, None, grad_rows, *grad_trained
