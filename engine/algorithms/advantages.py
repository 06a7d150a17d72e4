"""From replies' rewards to their tokens' advantages, with the KL term where it is part of the reward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlctl.config.algorithms.policy_gradient import Estimator, PolicyGradientSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Groups, Rollout, TrainingContext
from rlctl.engine.algorithms.updates import add_scores
from rlctl.engine.losses.advantages import advantages
from rlctl.engine.losses.policy import kl

Estimate = Callable[[list[list[Tensor]]], list[Tensor]]
"""Like `advantages`, for an estimator of the user's own."""


async def token_rewards(
    context: TrainingContext, recipe: Recipe, rollouts: Sequence[Rollout]
) -> tuple[list[Tensor], dict[str, float]]:
    """For each reply, what each of its tokens earns; and metrics. The reward itself comes with the last."""
    settings, metrics = recipe.algorithm, {}
    assert isinstance(settings, PolicyGradientSettings)
    rewards = [torch.zeros(one.trajectory.sampled_count, dtype=torch.float64) for one in rollouts]
    if settings.kl_coef and settings.kl_in == "reward":
        await add_scores(context, "reference", "reference_logprob", rollouts, recipe.rollout.temperature)
        arrays = [one.trajectory.arrays for one in rollouts]
        gaps = [torch.tensor(one["sampler_logprob"] - one["reference_logprob"]).double() for one in arrays]
        divergences = [kl(settings.kl_estimator, gap) for gap in gaps]
        rewards = [-settings.kl_coef * divergence for divergence in divergences]
        metrics["kl"] = torch.cat(divergences).mean().item()
    for earned, one in zip(rewards, rollouts, strict=True):
        earned[-1] += one.score.reward or 0.0
    return rewards, metrics


def assign(rollouts: Sequence[Rollout], values: Sequence[Tensor]) -> None:
    """Each tensor has an advantage for each token, or one for all."""
    for one, advantage in zip(rollouts, values, strict=True):
        one.advantage = advantage.mean().item()
        one.trajectory = one.trajectory.with_arrays(advantage=advantage.numpy())


async def assign_group_advantages(
    context: TrainingContext, recipe: Recipe, estimator: Estimator | Estimate, groups: Groups
) -> tuple[list[Rollout], dict[str, float]]:
    """Returns the replies that got an advantage, and metrics. One whose reward failed is left out."""
    groups = [scored for group in groups if (scored := [one for one in group if not one.score.error])]
    if not (rollouts := [one for group in groups for one in group]):
        return [], {}
    rewards, metrics = await token_rewards(context, recipe, rollouts)
    remaining = iter(rewards)
    grouped = [[next(remaining) for _ in group] for group in groups]
    assign(rollouts, estimator(grouped) if callable(estimator) else advantages(estimator, grouped))
    return rollouts, metrics
