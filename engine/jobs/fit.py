"""Checks that a run's sequences fit its models' context lengths, and that its model and devices suit it."""

import sys
from collections.abc import Mapping

from rlctl.config.recipe import Recipe
from rlctl.engine.jobs.layout_checks import check_layout
from rlctl.engine.jobs.replicas import check_replicas
from rlctl.errors import BadInput
from rlctl.run.plan import Inputs, ModelInfo
from rlctl.system import probe_cache


def check_fit(recipe: Recipe, inputs: Inputs, scorers: Mapping[str, ModelInfo]) -> None:
    _check_positions(recipe, inputs, "model", inputs.model)
    for name in scorers:
        if name.startswith("teacher."):
            _check_positions(recipe, inputs, "teacher", scorers[name])
    _check_load_balancing(recipe, inputs.model)
    check_layout(recipe, inputs.model)
    check_device(recipe, inputs.model)
    check_replicas(recipe, inputs.model, scorers)


def _check_positions(recipe: Recipe, inputs: Inputs, role: str, model: ModelInfo) -> None:
    positions = model.positions
    if not positions:
        return
    prompt = inputs.longest_prompt_tokens
    completion = recipe.longest_response_tokens
    limit = f"the {role}'s {positions} positions"
    if recipe.generates and prompt + completion > positions:
        cause = f"a prompt of {prompt} tokens and a completion of {completion} exceed {limit}"
        table = "rollout" if completion == recipe.rollout.max_response_tokens else "eval"
        raise BadInput(f"{table}.max_response_tokens", cause, "Lower it, or data.max_prompt_tokens.")
    if role == "model" and inputs.longest_example_tokens > positions:
        cause = f"an example of {inputs.longest_example_tokens} tokens exceeds {limit}"
        raise BadInput("data.max_example_tokens", cause, f"Set it to {positions}, to drop such rows.")


def _check_load_balancing(recipe: Recipe, model: ModelInfo) -> None:
    if not recipe.train.load_balancing_coef or any(layer.experts for layer in model.shape.layer_shapes):
        return
    cause = "the model is not a mixture of experts"
    if not model.is_native:
        cause = f"it needs the native kernels, and the model takes the fallback, since {model.path_reason}"
    raise BadInput("train.load_balancing_coef", cause, "Leave it out.")


def check_device(recipe: Recipe, model: ModelInfo) -> None:
    if not _torch_supports(recipe.resources.accelerator):
        raise BadInput(
            "resources.accelerator",
            "the installed torch has no CUDA",
            'Install a CUDA build, or set it to "cpu".',
        )
    if recipe.rollout.true_on_policy is not True:
        return
    from rlctl.engine.models.exactness import why_exact_is_impossible

    if reason := why_exact_is_impossible(model, recipe):
        raise BadInput(
            "rollout.true_on_policy",
            f"the sampler cannot equal the trainer bit for bit, since {reason}",
            'Set it to "auto". The metric logprob_gap/max shows how close they are.',
        )


def _torch_supports(accelerator: str) -> bool:
    """Whether torch supports the accelerator. The answer for CUDA is cached, to avoid importing torch."""

    def probe() -> bool:
        from rlctl.engine.devices import torch_supports

        return torch_supports(accelerator)

    if accelerator == "gpu" and "torch" not in sys.modules:
        return probe_cache.cached_probe("cuda-build", None, probe)
    return accelerator == "cpu" or probe()
