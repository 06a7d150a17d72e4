"""Decides about a run's starting model: whether its adapter is merged, and what stays quantised."""

from pathlib import Path

import msgspec

from rlctl.config.recipe import Recipe
from rlctl.config.schema.lora import Lora
from rlctl.engine.models import quantization
from rlctl.errors import BadInput
from rlctl.run.plan import CheckpointKind, Inputs, ModelInfo, ModelShape, Plan

_DEQUANTISE = 'model.quantization = "none"'


def resolve(recipe: Recipe, inputs: Inputs, notes: list[str]) -> tuple[Recipe, Inputs]:
    """Fill in the `[lora]` table of a starting adapter, and resolve `model.quantization`."""
    recipe, start = recipe.model_copy(deep=True), inputs.start_kind
    if isinstance(inputs, Plan):  # a fork, or a run of a sweep, has the model of the run that it shares with
        recipe.lora, recipe.model.quantization = inputs.recipe.lora, inputs.recipe.model.quantization
    elif start and start.lora.get("rank") and recipe.algorithm.trains:
        adapter = Lora.model_validate(start.lora)
        if obstacle := _why_not_continued(recipe.lora, adapter, start, inputs):
            trained = "a new adapter is trained" if recipe.lora.rank else "all weights are trained"
            notes.append(f"model.path: its adapter is merged and {trained}, since {obstacle}")
        else:
            recipe.lora = adapter
            inputs = msgspec.structs.replace(inputs, continues_adapter=True)
    if inputs.continues_adapter:
        notes[:] = [note for note in notes if not note.startswith("lora")]  # that the table has no effect
        notes.append(f"model.path: its adapter is trained further, over {inputs.base_model}")
    if start and recipe.algorithm.trains and not recipe.lora.rank and recipe.model.quantization == "auto":
        recipe.model.quantization = "none"  # all weights are trained, from their dequantised values
    resolve_quantization(recipe, inputs.model, start)
    return recipe, inputs


def _why_not_continued(given: Lora, adapter: Lora, start: CheckpointKind, inputs: Inputs) -> str:
    """Return why the starting adapter cannot be the run's adapter, or "" if it can."""
    for key in sorted(given.model_fields_set):
        ours, theirs = getattr(given, key), getattr(adapter, key)
        if key == "targets":  # an empty list asks for no particular layers
            ours, theirs = sorted(ours or theirs), sorted(theirs)
        if ours != theirs:
            cause = f"lora.{key} is {ours}, and the adapter's is {theirs}"
            if "rank" not in given.model_fields_set:
                fix = "Remove the key to train that adapter further, or set lora.rank for a new adapter."
                raise BadInput(f"lora.{key}", cause, fix)
            return cause
    if start.is_native == inputs.model.is_native or not inputs.model.shape.has_experts:
        return ""
    if inputs.source:
        return "the native kernels adapt experts otherwise than the transformers fallback of that run"
    cause = "the adapter is on experts, and on the transformers fallback it cannot be trained further"
    if "rank" not in given.model_fields_set:
        raise BadInput("model.path", cause, "Set lora.rank, to merge it and train a new adapter.")
    return cause


def resolve_quantization(recipe: Recipe, model: ModelInfo, start: CheckpointKind | None) -> None:
    """Replace `auto` in the recipe, and refuse a quantisation that the run could not have."""
    stored = quantization.stored_scheme(Path(model.folder))
    inherited = start.quantization.scheme if start and start.quantization else None
    if stored or inherited or recipe.model.is_quantized:
        quantization.require_library("model.quantization" if recipe.model.is_quantized else "model.path")
    scheme: str = recipe.model.quantization
    if scheme == "auto":
        has_all_weights = start and not start.lora.get("rank")
        scheme = inherited or (None if has_all_weights else stored) or "none"
    if scheme != "none":
        if scheme not in ("nf4", "int8") or stored not in (None, scheme):
            cause = f"the model's files are in {stored:.40}"
            fix = f"Use the unquantised model, or dequantise this one with {_DEQUANTISE}."
            raise BadInput("model.quantization", cause, fix)
        if error := why_not_quantised(recipe, model.shape):
            raise error
    recipe.model = recipe.model.model_copy(update={"quantization": scheme})


def why_not_quantised(recipe: Recipe, shape: ModelShape) -> BadInput | None:
    """Return the error for a run that cannot keep its model quantised."""
    if shape.has_experts:
        cause = "bitsandbytes does not quantise a model's experts, which are nearly all of its weights"
        return BadInput("model.quantization", cause, 'Set it to "none", and see train.offload.')
    if recipe.resources.accelerator == "npu":
        return BadInput("model.quantization", "bitsandbytes has no kernels for an NPU", 'Set it to "none".')
    if recipe.algorithm.trains and not recipe.lora.rank:
        cause = "the model is quantised, and quantised weights cannot be trained"
        return BadInput("lora.rank", cause, f"Set it, for example to 16, or set {_DEQUANTISE}.")
    if recipe.generates and recipe.rollout.is_server:
        cause = f"{recipe.rollout.engine} cannot sample with the quantised weights that rlctl holds"
        return BadInput("rollout.engine", cause, f'Set it to "native", or set {_DEQUANTISE}.')
    if "parameters" in recipe.train.offload:
        cause = "quantised weights stay on the device"
        return BadInput("train.offload", cause, f'Remove "parameters", or set {_DEQUANTISE}.')
    return None
