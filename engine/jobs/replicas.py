"""Checks that the native engine can split each model as the recipe says."""

from collections.abc import Mapping

from rlctl.config.recipe import Recipe
from rlctl.config.validate.engine_rules import engines, split_key
from rlctl.errors import BadInput
from rlctl.run.plan import ModelInfo


def check_replicas(recipe: Recipe, policy: ModelInfo, scorers: Mapping[str, ModelInfo]) -> None:
    for place, engine in engines(recipe).items():
        if engine.ranks_per_replica == 1:
            continue
        model, key = scorers.get(place, policy), split_key(place, engine)
        if not model.is_native:
            cause = (
                f"it needs the native kernels, and the model takes the fallback, since {model.path_reason}"
            )
            raise BadInput(key, cause, f"Remove it, or set {place}.engine to a server, with tensor_parallel.")
        if place == "rollout" and recipe.model.is_quantized:
            cause = f"weights that are held in {recipe.model.quantization} stay whole on each device"
            raise BadInput(key, cause, "Remove it, or do without model.quantization.")
        if engine.pipeline_parallel > model.shape.layers:
            cause = f"the model has {model.shape.layers} layers, and each device needs one"
            raise BadInput(key, cause, f"Set it to {model.shape.layers} or less.")
        key, experts = f"{place}.expert_parallel", max(layer.experts for layer in model.shape.layer_shapes)
        if engine.expert_parallel > 1 and not experts:
            raise BadInput(key, "the model has no experts", f"Remove it, or use {place}.pipeline_parallel.")
        if experts % engine.expert_parallel:
            cause = f"{engine.expert_parallel} devices cannot share the model's {experts} experts evenly"
            raise BadInput(key, cause, "Choose a number that divides them.")
