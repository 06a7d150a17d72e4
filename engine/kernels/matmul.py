"""Batch-invariant matmuls, and the probe that tells whether the BLAS library needs fixed tiles for that."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlctl.engine.kernels import onednn
from rlctl.engine.kernels.matmul_cache import MatmulCache

MIN_ROWS = 16  # below this, BLAS libraries switch to matrix-vector kernels that sum in another order
_TILE_ROWS = 64
_PROBED_ROWS_ON_CPU = (16, 17, 48, 128, 256, 512)
_PROBED_ROWS_ON_ACCELERATOR = (16, 17, 32, 48, 96, 128, 256, 512, 4096)

MatmulSize = tuple[int, int, bool]
"""A matmul's input features, its output features, and whether it has a bias."""


def concat(parts: Sequence[Tensor]) -> Tensor:
    """Return `torch.cat(parts)`, as a view if the parts are adjacent in one storage."""
    first, end = parts[0], parts[0].data_ptr()
    for part in parts:
        if part.data_ptr() != end or part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr():
            return torch.cat(list(parts))
        end += part.nbytes
    return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if rows.is_cuda:
        from rlctl.engine.kernels import triton_matmul

        if tile := triton_matmul.choose_tile(rows, weight):
            return triton_matmul.linear(rows, weight, bias, tile)
    return onednn.linear(rows, weight, bias) if onednn.serves(weight) else F.linear(rows, weight, bias)


def _padded_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, min_rows: int) -> Tensor:
    if len(rows) >= min_rows:
        return _linear(rows, weight, bias)
    return _linear(F.pad(rows, (0, 0, 0, min_rows - len(rows))), weight, bias)[: len(rows)]


def matmul(rows: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], tiled: bool) -> Tensor:
    weight = concat(weights)
    bias = concat(biases) if biases else None
    if tiled:
        return torch.cat([_padded_linear(tile, weight, bias, _TILE_ROWS) for tile in rows.split(_TILE_ROWS)])
    return _padded_linear(rows, weight, bias, MIN_ROWS)


def _matmul_with_packing(
    rows: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], cache: MatmulCache
) -> Tensor:
    """Compute `matmul`. If oneDNN serves it, a few rows use a packed weight, which the cache keeps."""
    if len(rows) <= onednn.MAX_PACKED_ROWS:
        if cache.packed_weight is None and onednn.serves(weight := concat(weights)):
            cache.packed_weight = onednn.pack(weight)
        if cache.packed_weight is not None:
            return _padded_linear(rows, cache.packed_weight, concat(biases) if biases else None, MIN_ROWS)
    return matmul(rows, weights, biases, tiled=False)


def _forward(
    rows: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], tiled: bool, cache: MatmulCache | None
) -> Tensor:
    if cache is None or tiled:
        return matmul(rows, weights, biases, tiled)
    return cache.apply(partial(_matmul_with_packing, weights=weights, biases=biases, cache=cache), rows)


@contextmanager
def split_k() -> Iterator[None]:
    """Let cuBLASLt split a long sum, with float32 partial sums. That is deterministic, not batch-invariant.

    A gradient is summed over all tokens, and without split-K a small gradient leaves most of a GPU idle.
    """
    settings: Any = torch.backends.cuda.matmul
    before = (
        settings.allow_bf16_reduced_precision_reduction,
        settings.allow_bf16_reduced_precision_reduction_split_k,
    )
    settings.allow_bf16_reduced_precision_reduction = (False, True)
    try:
        yield
    finally:
        settings.allow_bf16_reduced_precision_reduction = before


class _Matmul(torch.autograd.Function):
    """Saves the weights and not their concatenation, so that FSDP can free them between the passes."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, tiled: bool, cache: MatmulCache | None, count: int, *parameters: Tensor
    ) -> Tensor:
        weights, biases = parameters[:count], parameters[count:]
        trained = any(ctx.needs_input_grad[4:])
        ctx.save_for_backward(rows if trained else None, *weights)
        ctx.biases = len(biases)
        return _forward(rows, weights, biases, tiled, cache)

    @staticmethod
    @split_k()
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, *weights = ctx.saved_tensors
        grad_rows = grad_out @ concat(weights)
        sizes = [len(weight) for weight in weights]
        if rows is None:
            return grad_rows, None, None, None, *[None] * (len(weights) + ctx.biases)
        grad_biases = grad_out.sum(0).split(sizes) if ctx.biases else ()
        return grad_rows, None, None, None, *(grad_out.T @ rows).split(sizes), *grad_biases


class Projection:
    """Linear layers that share an input, fused into one matmul, such as `qkv_proj` or `gate_up_proj`."""

    def __init__(self, *layers: nn.Linear) -> None:
        self._layers = layers
        outputs = sum(layer.out_features for layer in layers)
        self.size: MatmulSize = (layers[0].in_features, outputs, layers[0].bias is not None)
        self.tiled_in_sampling = self.tiled_in_training = False
        """Whether to multiply in tiles of a fixed shape, which is slower but batch-invariant on any BLAS."""
        self.cache: MatmulCache | None = None
        """Whoever changes the weights must clear this."""

    def __call__(self, rows: Tensor) -> Tensor:
        weights, biases = self._weights_and_biases()
        if not torch.is_grad_enabled():
            return _forward(rows, weights, biases, self._is_tiled(), self.cache)
        return _Matmul.apply(rows, self._is_tiled(), self.cache, len(weights), *weights, *biases)  # type: ignore[no-untyped-call, no-any-return]

    def _is_tiled(self) -> bool:
        return self.tiled_in_training if torch.is_grad_enabled() else self.tiled_in_sampling

    def _weights_and_biases(self) -> tuple[list[Tensor], list[Tensor]]:
        """FSDP swaps the parameters of a module, so they are looked up in each call."""
        biases: list[Tensor] = [layer.bias for layer in self._layers] if self.size[2] else []
        return [layer.weight for layer in self._layers], biases

    @torch.no_grad()
    def fuse_storage(self) -> None:
        """Move the layers' weights into one storage, which saves a copy in each call.

        Call this once the weights are on the device where they will stay.
        """
        for parts in filter(None, self._weights_and_biases()):
            for part, view in zip(parts, concat(parts).split([len(part) for part in parts]), strict=True):
                part.data = view


def is_batch_invariant(size: MatmulSize, like: Tensor) -> bool:
    """Test whether a matmul is batch-invariant in the dtype and on the device of `like`.

    No BLAS library promises that. Each sum in the test has terms that cancel, which leaves only its rounding
    error, so two orders of summing differ almost everywhere. With plain noise, rounding to bfloat16 would
    hide nearly all of the difference.
    """
    width, outputs, has_bias = size
    counts = _PROBED_ROWS_ON_CPU if like.is_cpu else _PROBED_ROWS_ON_ACCELERATOR
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(width, generator=generator)

    def paired_noise(count: int, sign: int) -> Tensor:
        noise = torch.randn(2, 67, width // 2, generator=generator)
        half = noise[0] * (3 * noise[1]).exp()
        distinct = F.pad(torch.cat([half, sign * half], 1), (0, width % 2))[:, order].to(like)
        return distinct[torch.arange(count) % len(distinct)].contiguous()

    rows, weight = paired_noise(counts[-1] + 3, -1), paired_noise(outputs, 1)
    bias = like.new_zeros(outputs) if has_bias else None
    expected = _linear(rows, weight, bias)
    cases = [(count, weight) for count in counts]
    if onednn.serves(weight):
        packed = onednn.pack(weight)
        cases += [(count, packed) for count in counts if count <= onednn.MAX_PACKED_ROWS]
    return all(
        torch.equal(_linear(rows[3 : 3 + count].clone(), operand, bias), expected[3 : 3 + count])
        for count, operand in cases
    )


def batch_dependent(projections: Iterable[Projection], like: Tensor) -> set[MatmulSize]:
    """Return the sizes of the matmuls that need fixed tiles to be batch-invariant."""
    sizes = {projection.size for projection in projections}
    return {size for size in sizes if not is_batch_invariant(size, like)}
