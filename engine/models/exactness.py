"""Decides whether a run is exactly on-policy, from `rollout.true_on_policy`, the model and the device."""

from rlctl.config.recipe import Recipe
from rlctl.engine.devices import runs_triton
from rlctl.engine.kernels.attention import PAGE_SIZE
from rlctl.run.plan import ModelInfo, Plan

_MAX_AUTO_OVERHEAD = 0.05
_CPU_SLOWDOWN = 5
"""How much slower a FLOP is on a CPU in token-by-token attention than in a large matmul."""


def why_exact_is_impossible(model: ModelInfo, recipe: Recipe) -> str:
    """Return why the sampler cannot match the trainer bit for bit, or "" if it can."""
    accelerator = recipe.resources.accelerator
    if recipe.rollout.is_server:
        return f"{recipe.rollout.engine} samples with kernels of its own"
    if accelerator == "npu":
        return "an NPU runs torch's kernels, which are not batch-invariant"
    if not model.is_native:
        return (
            f"this model takes the transformers fallback, which is not batch-invariant: {model.path_reason}"
        )
    dtype, head_dim = recipe.model.dtype, model.shape.head_dim
    if accelerator == "gpu" and not runs_triton(accelerator, dtype, head_dim):
        return (
            "the batch-invariant GPU kernels need bfloat16 and a head size of 32, 64, 128 or 256, "
            f"and this is {dtype} with a head size of {head_dim}"
        )
    return ""


def why_no_speculation(model: ModelInfo, recipe: Recipe) -> str:
    """Return why the native sampler cannot verify drafts for a model, or "" if it can.

    Drafts depend on timing and are in no checkpoint, so they must not be able to change a bit.
    """
    accelerator = recipe.resources.accelerator
    if not model.is_native:
        return f"this model takes the transformers fallback: {model.path_reason}"
    if model.shape.is_recurrent:
        return "a rejected draft cannot be taken out of Gated DeltaNet's recurrent state"
    if accelerator != "cpu" and not runs_triton(accelerator, recipe.model.dtype, model.shape.head_dim):
        return "this run has torch's kernels, which are batch-invariant only on a CPU"
    return ""


def _cpu_overhead(plan: Plan, recipe: Recipe) -> float:
    """Estimate the fraction that exactness adds to a step, by repeating attention a token at a time.

    A token's matmuls take 2 FLOPs a parameter in sampling, and 6 in training.
    """
    shape = plan.model.shape
    keys = plan.longest_prompt_tokens + recipe.rollout.max_response_tokens / 2 + PAGE_SIZE
    attention = 4 * shape.layers * shape.heads * shape.head_dim * keys
    return _CPU_SLOWDOWN * attention / (8 * shape.parameters + (3 + _CPU_SLOWDOWN) * attention)


def why_not_exact(plan: Plan, recipe: Recipe) -> str:
    """Return why a run does not use the exact kernels, or "" if it does."""
    setting = recipe.rollout.true_on_policy
    if reason := why_exact_is_impossible(plan.model, recipe):
        return reason
    if recipe.resources.accelerator == "gpu":  # the fastest kernels make a completion depend on its batch
        return "rollout.true_on_policy is false" if setting is False and not recipe.is_deterministic else ""
    if not recipe.algorithm.is_on_policy:
        return f"{recipe.algorithm.type} has no use for it"
    # An agent's prompts are not known before the run. With truncation, rounding can move a token across the
    # cutoff, which changes the other tokens' log-probabilities by far more than rounding.
    weighs_cost = not recipe.has_agent and not recipe.rollout.sampling.truncates
    if setting == "auto" and weighs_cost and (cost := _cpu_overhead(plan, recipe)) >= _MAX_AUTO_OVERHEAD:
        return f"it would add about {cost:.0%} to a step; rollout.true_on_policy = true pays that"
    return "rollout.true_on_policy is false" if setting is False else ""
