"""PPO: a critic values each token, GAE turns the values into advantages, and both models are trained."""

from itertools import accumulate
from statistics import fmean

import torch
from torch import Tensor

from rlctl.config.algorithms.ppo import PpoSettings
from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.algorithms.experience import Experience, by_group, set_advantages
from rlctl.engine.algorithms.policy_gradient import PolicyGradient
from rlctl.engine.algorithms.rollouts import flatten, without_errors
from rlctl.engine.algorithms.step import Step
from rlctl.engine.algorithms.updates import add_logprobs, mini_batches, summarize_updates, trajectories_of
from rlctl.engine.losses.advantages import gae, whitened
from rlctl.engine.losses.supervised import ValueLoss


class Ppo(PolicyGradient[PpoSettings]):
    """A plug-in's advantages replace GAE's for the policy. The critic learns GAE's returns in any case."""

    async def collect(self, step: Step[PpoSettings]) -> Experience:
        groups = await self.sample(step)
        return Experience(groups, without_errors(flatten(groups)), {})

    async def learn(self, step: Step[PpoSettings], experience: Experience) -> dict[str, float]:
        settings = step.settings
        metrics: dict[str, float] = {"skipped_updates": 0}
        # A plug-in step may choose no completions, or some whose reward failed and which have no returns.
        if scored := without_errors(experience.rollouts):
            rewards, metrics = await self.token_rewards(step, scored)
            await add_logprobs(self.context, "critic", "value", scored)
            values = [torch.tensor(rollout.trajectory.arrays["value"]).double() for rollout in scored]
            advantages = [
                _episode_gae(settings, rollout, reward, value)
                for rollout, reward, value in zip(scored, rewards, values, strict=True)
            ]
            if self.plugin_advantage:
                set_advantages(scored, self.plugin_advantage(by_group(experience.groups, rewards)))
            elif not self.plugin_step:
                set_advantages(scored, whitened(advantages))
            metrics |= await self._update_critic(step, scored, values, advantages)

        if step.number - step.recipe.sft_warmup_steps > settings.critic_warmup_steps:
            policy_metrics = await self.update_policy(step, experience.rollouts)
            policy_metrics["skipped_updates"] += metrics["skipped_updates"]
            metrics |= policy_metrics
        return metrics

    async def _update_critic(
        self, step: Step[PpoSettings], rollouts: list[Rollout], values: list[Tensor], advantages: list[Tensor]
    ) -> dict[str, float]:
        settings = step.settings
        for rollout, value, advantage in zip(rollouts, values, advantages, strict=True):
            rollout.add_arrays(**{"return": (value + advantage).numpy()})
        loss = ValueLoss(settings.value_clip)
        batches = mini_batches(step.recipe, rollouts, settings.aggregation)
        updates = [
            await self.context.train_step(trajectories_of(batch), loss, settings.critic_lr, "critic")
            for batch in batches * step.recipe.train.epochs_per_step
        ]

        summary = summarize_updates(updates)
        metrics = {f"critic/{name}": summary[name] for name in ("loss", "grad_norm", "clip_fraction")}
        predictions, residuals = torch.cat(values), torch.cat(advantages)
        metrics["critic/value"] = fmean(predictions.tolist())
        if return_variance := (predictions + residuals).var(correction=0).item():
            metrics["critic/explained_variance"] = 1 - residuals.var(correction=0).item() / return_variance
        return metrics | {"skipped_updates": summary["skipped_updates"]}


def _episode_gae(settings: PpoSettings, rollout: Rollout, rewards: Tensor, values: Tensor) -> Tensor:
    """Compute GAE within each sequence, as an agent's sequences have no order. Each ends with the score."""
    lengths = [sequence.sampled_count for sequence in rollout.trajectory.sequences]
    rewards = rewards.clone()
    for end in accumulate(lengths[:-1]):
        rewards[end - 1] += rollout.score.reward or 0.0
    parts = zip(rewards.split(lengths), values.split(lengths), strict=True)
    return torch.cat([gae(reward, value, settings.gamma, settings.gae_lambda) for reward, value in parts])
