"""Evaluation on held-out prompts: mean reward, pass@k and the majority vote, also by set and by column."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import comb
from statistics import fmean
from typing import TypeVar

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Groups, Rollout, TrainingContext
from rlctl.engine.algorithms.rollouts import RolloutStats, flatten, generate_groups
from rlctl.engine.algorithms.step import StepOutput
from rlctl.engine.common.trajectory import Key
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.sources import covers, first_reward

_Item = TypeVar("_Item")

Vote = tuple[str, bool]
"""A completion's answer, and whether it passed."""


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def majority(votes: Sequence[Vote]) -> float:
    """Return the chance that the commonest answer passes, with ties broken at random. "" is no vote."""
    counts = Counter(answer for answer, _ in votes if answer)
    passes = Counter(answer for answer, passed in votes if passed)
    winners = [answer for answer, count in counts.items() if count == max(counts.values())]
    return fmean(passes[answer] / counts[answer] for answer in winners) if winners else 0.0


async def generate_eval_groups(
    context: TrainingContext, recipe: Recipe, prompts: Sequence[Prompt], step: int, first_index: int = 0
) -> Groups:
    key = Key(recipe.seed, "evaluate", step, prompt=first_index)
    samples = recipe.eval.samples_per_prompt
    return await generate_groups(context, recipe, prompts, key, samples, recipe.eval_sampling)


def summarize_evaluation(groups: Groups, recipe: Recipe) -> StepOutput:
    """Compute an evaluation's metrics. A completion whose reward failed never makes a score look better."""
    floored = _with_errors_at_the_floor(groups, recipe)
    stats = RolloutStats().add(floored)
    metrics = eval_metrics("", _metrics(floored, stats, recipe))
    for name, subset in by_eval_set(floored, lambda group: group[0].prompt).items():
        if name:
            metrics |= eval_metrics(name, _metrics(subset, RolloutStats().add(subset), recipe))
    best_metric = recipe.checkpoint.best_metric
    score = metrics.get(best_metric or "eval/reward")
    if best_metric and score is not None:  # `RUN@best` ranks from the database, without the recipe
        metrics["eval/score"] = score
    return StepOutput(metrics, groups, errors=stats.errors, score=score)


def by_eval_set(items: Sequence[_Item], prompt_of: Callable[[_Item], Prompt]) -> dict[str, list[_Item]]:
    """Split items by the name of their evaluation set, which is "" for all if the sets have no names."""
    subsets: dict[str, list[_Item]] = {}
    for item in items:
        subsets.setdefault(prompt_of(item).eval_set, []).append(item)
    return subsets


def eval_metrics(eval_set: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """Name the metrics of a named set, or with "", of the whole evaluation."""
    prefix = f"eval/{eval_set}" if eval_set else "eval"
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _metrics(groups: Groups, stats: RolloutStats, recipe: Recipe) -> dict[str, float]:
    training_only = ("reward/mean", "zero_variance_fraction")
    metrics = {name: value for name, value in stats.metrics.items() if name not in training_only}
    if recipe.reward:
        metrics |= _accuracy_metrics(groups, recipe)
        subsets: defaultdict[str, Groups] = defaultdict(list)
        for column in recipe.eval.group_by:
            for group in groups:
                if column in group[0].prompt.columns:
                    subsets[f"by/{column}/{group[0].prompt.columns[column]}"].append(group)
        for prefix, subset in subsets.items():
            results = _accuracy_metrics(subset, recipe) | {"prompts": len(subset)}
            metrics |= {f"{prefix}/{name}": value for name, value in results.items()}
    return metrics


def _with_errors_at_the_floor(groups: Groups, recipe: Recipe) -> Groups:
    """Give each error the lower of 0 and this evaluation's lowest reward, and the same for each reward part.

    A completion to which no reward applies gets that reward too. If no completion has a reward, there is no
    floor: 0 could be the best value that the reward has.
    """
    scores = [rollout.score for rollout in flatten(groups)]
    rewards = [score.reward for score in scores if score.reward is not None]
    if not rewards:
        return groups
    lowest_reward = min(0.0, *rewards)
    lowest_parts: dict[str, float] = {}
    for score in scores:
        for name, value in score.parts.items():
            lowest_parts[name] = min(value, lowest_parts.get(name, 0.0))

    def floored(rollout: Rollout) -> Rollout:
        if rollout.score.unscored:
            return replace(rollout, score=replace(rollout.score, reward=lowest_reward))
        if not rollout.score.error:
            return rollout
        rewards = zip(recipe.reward_names, recipe.reward, strict=True)
        names = {name for name, reward in rewards if covers(reward, rollout.prompt.origin.sources)}
        parts = {part: value for part, value in lowest_parts.items() if part.partition("/")[0] in names}
        return replace(rollout, score=replace(rollout.score, reward=lowest_reward, parts=parts))

    return [[floored(rollout) for rollout in group] for group in groups]


def _vote(rollout: Rollout, recipe: Recipe) -> Vote:
    score = rollout.score
    first = first_reward(recipe.reward, rollout.prompt.origin.sources)
    value = score.parts.get(recipe.reward_names[first])
    if score.error or value is None:
        return "", False
    passed = value >= recipe.eval.pass_score
    if passed and recipe.reward[first].accepts_equivalent_answers:
        return " ", True
    return rollout.trajectory.final_text.strip() if score.answer is None else score.answer, passed


def _accuracy_metrics(groups: Groups, recipe: Recipe) -> dict[str, float]:
    samples = recipe.eval.samples_per_prompt
    group_votes = [[_vote(rollout, recipe) for rollout in group] for group in groups]
    pass_counts = [sum(passed for _, passed in votes) for votes in group_votes]
    rewards = [rollout.score.reward for rollout in flatten(groups) if rollout.score.reward is not None]
    metrics = {"reward": fmean(rewards)} if rewards else {}
    for k in recipe.eval.pass_at_ks:
        metrics[f"pass@{k}"] = fmean(pass_at(k, samples, passed) for passed in pass_counts)
    if samples > 1:
        metrics[f"majority@{samples}"] = fmean(majority(votes) for votes in group_votes)
    return metrics
