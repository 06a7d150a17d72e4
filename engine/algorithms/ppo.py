"""PPO: a critic values each token, GAE turns that into advantages, and both models are trained."""

from statistics import fmean

import torch

from rlctl.config.algorithms.ppo import PpoSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.advantages import assign, token_rewards
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import StepOutput, TrainingContext
from rlctl.engine.algorithms.rollouts import flat, step_output
from rlctl.engine.algorithms.updates import add_scores, mini_batches, summarise_updates, update_policy
from rlctl.engine.losses.advantages import gae, whitened
from rlctl.engine.losses.policy import PolicyLoss
from rlctl.engine.losses.supervised import ValueLoss


class Ppo(Algorithm):
    async def step(self, context: TrainingContext, recipe: Recipe, step: int) -> StepOutput:
        settings = recipe.algorithm
        assert isinstance(settings, PpoSettings)
        groups = await self.sample(context, recipe, step)
        rollouts = [one for one in flat(groups) if not one.score.error]
        rewards, metrics = await token_rewards(context, recipe, rollouts)

        await add_scores(context, "critic", "value", rollouts, 1.0)
        values = [torch.tensor(one.trajectory.arrays["value"]).double() for one in rollouts]
        gains = [
            gae(*pair, settings.gamma, settings.gae_lambda) for pair in zip(rewards, values, strict=True)
        ]
        assign(rollouts, whitened(gains))
        for one, value, gain in zip(rollouts, values, gains, strict=True):
            one.trajectory = one.trajectory.with_arrays(**{"return": (value + gain).numpy()})

        updates = [
            await context.train(
                [one.trajectory for one in batch],
                ValueLoss(settings.value_clip),
                settings.critic_lr,
                "critic",
            )
            for batch in mini_batches(recipe, rollouts)
        ]
        critic, errors, guesses = summarise_updates(updates), torch.cat(gains), torch.cat(values)
        metrics |= {f"critic/{name}": critic[name] for name in ("loss", "grad_norm", "clip_fraction")}
        metrics["critic/value"] = fmean(guesses.tolist())
        if spread := (guesses + errors).var(correction=0).item():
            metrics["critic/explained_variance"] = 1 - errors.var(correction=0).item() / spread
        if step - recipe.sft_warmup_steps > settings.critic_warmup_steps:
            loss, lr = PolicyLoss(settings, recipe.rollout.temperature), self.learning_rate(recipe, step)
            metrics |= await update_policy(context, recipe, step, rollouts, loss, lr=lr)
        metrics["skipped_updates"] = metrics.get("skipped_updates", 0) + critic["skipped_updates"]
        return step_output(groups, metrics | self.epoch)
