"""Counts the part of a model that one rank holds, when its layers or its experts are split over ranks."""

import math

from rlctl.config.schema.engine import Engine
from rlctl.run.plan import ModelShape


def layer_experts(shape: ModelShape) -> int:
    """Return the parameters of the experts of the largest layer."""
    return max((layer.expert_weights for layer in shape.layer_shapes), default=0)


def all_experts(shape: ModelShape) -> int:
    return sum(layer.expert_weights * layer.count for layer in shape.layer_shapes)


def gathered_parameters(shape: ModelShape, expert_parallel: int) -> int:
    """Return the parameters that FSDP holds unsharded at once. A rank gathers only its own experts."""
    layers = min(2, sum(layer.count for layer in shape.layer_shapes if layer.experts))
    experts = layers * layer_experts(shape)
    return shape.in_use - experts + experts // expert_parallel


def stage_fraction(shape: ModelShape, engine: Engine) -> float:
    """Return the fraction of the layers, and of their KV cache, on the fullest rank of a native replica."""
    return 1.0 if engine.is_server else math.ceil(shape.layers / engine.pipeline_parallel) / shape.layers


def replica_parameters(shape: ModelShape, engine: Engine) -> int:
    """Return the parameters on the fullest rank of a native replica, or those of a whole server."""
    if engine.ranks_per_replica == 1:
        return shape.parameters
    experts = all_experts(shape)
    parameters = shape.parameters - experts + experts // engine.expert_parallel
    if engine.pipeline_parallel == 1:
        return parameters
    embedding = shape.vocabulary * shape.hidden  # the first rank has this, and the last has lm_head
    return embedding + int(max(0, parameters - 2 * embedding) * stage_fraction(shape, engine))
