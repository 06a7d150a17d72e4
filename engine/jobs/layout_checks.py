"""Checks that a model can be split as the trainer's layout says."""

import math

from rlctl.config.recipe import Recipe
from rlctl.errors import BadInput
from rlctl.run.plan import ModelInfo, ModelShape


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0] or [1]


def context_parallel_sizes(shape: ModelShape) -> list[int]:
    """Return the sizes that divide the heads of every layer. Without native layers, that is only 1."""
    return _divisors(math.gcd(*(layer.heads or shape.heads for layer in shape.layer_shapes)))


def expert_parallel_sizes(shape: ModelShape) -> list[int]:
    """Return the sizes that divide the experts of every MoE layer. Without such layers, that is only 1."""
    return _divisors(math.gcd(*(layer.experts for layer in shape.layer_shapes)))


def check_layout(recipe: Recipe, model: ModelInfo) -> None:
    for key, sizes, parts in (
        ("context_parallel", context_parallel_sizes(model.shape), "heads"),
        ("expert_parallel", expert_parallel_sizes(model.shape), "experts"),
    ):
        size = getattr(recipe.train, key)
        if size in sizes:
            continue
        cause, fix = f"{size} ranks cannot divide each layer's {parts} evenly", f"Set it to one of {sizes}."
        if not model.is_native:
            cause = (
                f"it needs the native kernels, and the model takes the fallback, since {model.path_reason}"
            )
        elif parts == "experts" and not model.shape.has_experts:
            cause = "the model is not a mixture of experts"
        raise BadInput(f"train.{key}", cause, fix if len(sizes) > 1 else "Leave it out.")
