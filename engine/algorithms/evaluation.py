"""Evaluation on held-out prompts: mean reward, pass@k and the majority vote, in all and by column."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import comb
from statistics import fmean

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Groups, Rollout, StepOutput, TrainingContext
from rlctl.engine.algorithms.rollouts import Tally, flat, sample_groups
from rlctl.engine.common.trajectory import Key
from rlctl.engine.data.prompts import Prompt


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def majority(ballots: Sequence[tuple[str, bool]]) -> float:
    """The chance that the commonest answer passes, with ties drawn by lot. An empty one is no vote."""
    votes = Counter(answer for answer, _ in ballots if answer)
    passes = Counter(answer for answer, passed in ballots if passed)
    winners = [answer for answer, count in votes.items() if count == max(votes.values())]
    return fmean(passes[answer] / votes[answer] for answer in winners) if winners else 0.0


async def evaluate(
    context: TrainingContext, recipe: Recipe, prompts: Sequence[Prompt], step: int
) -> StepOutput:
    key, samples = Key(recipe.seed, "evaluate", step), recipe.eval.samples_per_prompt
    limit = recipe.rollout.max_response_tokens
    groups = await sample_groups(context, prompts, key, samples, limit, recipe.eval_temperature)
    return summarise(groups, recipe)


def summarise(groups: Groups, recipe: Recipe) -> StepOutput:
    """The evaluation's metrics. A completion whose reward had an error never makes a score look better."""
    counted = _with_errors_at_the_floor(groups)
    tally = Tally().add(counted)
    unwanted = ("reward/mean", "zero_variance_fraction")
    metrics = {name: value for name, value in tally.metrics.items() if name not in unwanted}
    if recipe.reward:
        metrics |= _results(counted, recipe)
        parts: defaultdict[str, Groups] = defaultdict(list)
        for column in recipe.eval.group_by:
            for group in counted:
                parts[f"by/{column}/{group[0].prompt.columns[column]}"].append(group)
        for prefix, part in parts.items():
            results = _results(part, recipe) | {"prompts": len(part)}
            metrics |= {f"{prefix}/{name}": value for name, value in results.items()}
    named = {f"eval/{name}": value for name, value in metrics.items()}
    return StepOutput(named, groups, errors=tally.errors, score=metrics.get("reward"))


def _with_errors_at_the_floor(groups: Groups) -> Groups:
    """Give each error the lower of 0 and this evaluation's lowest reward, and the same for each reward part.

    If no completion has a reward, there is no floor: 0 could be the best value that the reward has.
    """
    scores = [rollout.score for rollout in flat(groups)]
    rewards = [score.reward for score in scores if score.reward is not None]
    if not rewards:
        return groups
    lowest_reward, lowest_parts = min(0.0, *rewards), dict[str, float]()
    for score in scores:
        for name, value in score.parts.items():
            lowest_parts[name] = min(value, lowest_parts.get(name, 0.0))

    def counted(rollout: Rollout) -> Rollout:
        if not rollout.score.error:
            return rollout
        return replace(rollout, score=replace(rollout.score, reward=lowest_reward, parts=lowest_parts))

    return [[counted(rollout) for rollout in group] for group in groups]


def _results(groups: Groups, recipe: Recipe) -> dict[str, float]:
    samples, judge = recipe.eval.samples_per_prompt, recipe.reward_names[0]

    def ballot(one: Rollout) -> tuple[str, bool]:
        if one.score.error:
            return "", False
        passed, answer = one.score.parts[judge] >= recipe.eval.pass_score, one.score.answer
        if passed and recipe.reward[0].type == "math":  # all right answers are equal, however they are spelt
            return " ", True
        return one.trajectory.text.strip() if answer is None else answer, passed

    ballots = [list(map(ballot, group)) for group in groups]
    rewards = [one.score.reward for one in flat(groups) if one.score.reward is not None]
    results = {"reward": fmean(rewards)} if rewards else {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        results[f"pass@{k}"] = fmean(
            pass_at(k, samples, sum(passed for _, passed in cast)) for cast in ballots
        )
    return results | ({f"majority@{samples}": fmean(map(majority, ballots))} if samples > 1 else {})
