"""Evaluation on held-out prompts: mean reward and pass@k."""

from collections.abc import Sequence
from math import comb
from statistics import fmean

from rlctl.engine.algorithms.rollouts import reward_warnings, roll_out, summarise
from rlctl.engine.algorithms.verbs import Outcome, Verbs
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.trajectory import Key
from rlctl.recipe import Recipe


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


async def evaluate(verbs: Verbs, recipe: Recipe, prompts: Sequence[Prompt], step: int) -> Outcome:
    settings, rollout = recipe.eval, recipe.rollout
    samples = settings.samples_per_prompt
    temperature = rollout.temperature if settings.temperature is None else settings.temperature
    key = Key(recipe.seed, "evaluate", step)
    groups = await roll_out(verbs, prompts, key, samples, rollout.max_response_tokens, temperature)

    metrics = summarise(groups)
    metrics["reward"] = metrics.pop("reward/mean")
    judge = recipe.reward_names[0]
    passed = [
        sum(not one.score.error and one.score.parts[judge] >= settings.pass_score for one in group)
        for group in groups
    ]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        metrics[f"pass@{k}"] = fmean(pass_at(k, samples, count) for count in passed)
    return Outcome(
        {f"eval/{name}": value for name, value in metrics.items()}, groups, reward_warnings(groups)
    )
