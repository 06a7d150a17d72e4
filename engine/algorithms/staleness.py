"""What an asynchronous step reports: how old its tokens are, and how far the sampler is from the trainer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.engine.algorithms.context import Rollout, Runtime
from rlctl.engine.algorithms.logprob_gap import gap_metrics
from rlctl.engine.algorithms.rollouts import rollout_request
from rlctl.engine.algorithms.step import Step
from rlctl.engine.common.trajectory import Key
from rlctl.engine.data.prompts import Prompt

_PROBE_TOKENS = 16
_STAND_IN = [{"role": "user", "content": "Say something."}]


async def probe_logprob_gap(
    runtime: Runtime, step: Step[AlgorithmSettings], prompt: Prompt
) -> dict[str, float]:
    """Measure the gap at equal weights on one short completion, which is neither trained on nor recorded.

    A step's own tokens may all be of older weights, and would then show no faulty weight sync or kernel. Each
    step's probe goes to the next rollout worker.
    """
    recipe = step.recipe
    if not prompt.tokens:  # an agent or an environment makes the run's prompts
        tokens = runtime.chat.render(_STAND_IN, prompt) or [0]
        prompt = replace(prompt, tokens=tokens[: recipe.data.max_prompt_tokens])
    key = Key(recipe.seed, "probe", step.number, prompt=step.number)
    request = rollout_request(recipe, key, prompt, recipe.rollout.sampling)
    probe = await runtime.context.probe(replace(request, max_tokens=min(request.max_tokens, _PROBE_TOKENS)))
    (logprobs,) = await runtime.context.logprobs("policy", [probe], recipe.rollout.scored_sampling)
    return gap_metrics(logprobs - probe.arrays["sampler_logprob"])


def add_staleness(step: Step[AlgorithmSettings], rollouts: Sequence[Rollout]) -> None:
    """Attach the array `staleness`: the steps that have been trained since each token's weight version."""
    for rollout in rollouts:
        rollout.add_arrays(staleness=(step.number - 1 - rollout.trajectory.versions).astype(np.float32))


def staleness_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    arrays = [rollout.trajectory.arrays["staleness"] for rollout in rollouts]
    staleness = np.concatenate(arrays)
    if not len(staleness):  # every agent ended without a completion
        return {}
    return {
        "staleness/mean": float(staleness.mean(dtype=np.float64)),
        "staleness/max": int(staleness.max()),
        "staleness/mixed_fraction": sum(len(np.unique(array)) > 1 for array in arrays) / len(arrays),
    }
