"""What `rollout.true_on_policy` comes to for a model and a device."""

from rlctl.config.recipe import Recipe
from rlctl.engine.devices import runs_triton
from rlctl.engine.kernels.attention import PAGE
from rlctl.run.plan import ModelInfo, Plan

_AFFORDABLE = 0.05
_CPU_SLOWNESS = 5
"""The time of an operation of token-by-token attention on a CPU, over that of one in a large product."""


def obstacle(model: ModelInfo, recipe: Recipe) -> str:
    """Why the sampler cannot give the trainer's bits; nothing if it can."""
    accelerator, dtype, head_dim = recipe.resources.accelerator, recipe.model.dtype, model.shape.head_dim
    if recipe.rollout.is_server:
        return f"{recipe.rollout.engine} samples with kernels of its own"
    if accelerator == "npu":
        return "an NPU takes torch's kernels, which round by the batch"
    if not model.is_native:
        return f"transformers' own code runs this model, and rounds by the batch: {model.path_reason}"
    if accelerator == "gpu" and not runs_triton(accelerator, dtype, head_dim):
        return (
            "the exact GPU kernels need bfloat16 and heads of 32, 64 or 128 values, "
            f"and this is {dtype} with heads of {head_dim}"
        )
    return ""


def cost_on_a_cpu(plan: Plan, recipe: Recipe) -> float:
    """The share that exactness adds to a step's arithmetic: attention once more, a token at a time.

    A token's products take 2 operations a parameter in sampling, and 6 in training.
    """
    shape = plan.model.shape
    keys = plan.longest_prompt_tokens + recipe.rollout.max_response_tokens / 2 + PAGE
    attention = 4 * shape.layers * shape.heads * shape.head_dim * keys
    return _CPU_SLOWNESS * attention / (8 * shape.parameters + (3 + _CPU_SLOWNESS) * attention)


def why_not_exact(plan: Plan, recipe: Recipe) -> str:
    """Why a run does not take the exact kernels; nothing if it does."""
    wish = recipe.rollout.true_on_policy
    if reason := obstacle(plan.model, recipe):
        return reason
    if recipe.resources.accelerator == "gpu":  # the others make a reply depend on its batch
        return "rollout.true_on_policy is false" if wish is False and not recipe.is_deterministic else ""
    if not recipe.algorithm.is_on_policy:
        return f"{recipe.algorithm.type} has no use for it"
    if wish == "auto" and (cost := cost_on_a_cpu(plan, recipe)) >= _AFFORDABLE:
        return f"it would add about {cost:.0%} to a step; rollout.true_on_policy = true pays that"
    return "rollout.true_on_policy is false" if wish is False else ""
