"""The base class of the policy-gradient algorithms, and the three places where a plug-in comes in."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from rlctl.config.algorithms.policy_gradient import Estimator, PolicyGradientSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Groups, Rollout, Runtime
from rlctl.engine.algorithms.experience import Experience, by_group, set_advantages
from rlctl.engine.algorithms.logprob_gap import pooled_gap
from rlctl.engine.algorithms.plugins.api import Run
from rlctl.engine.algorithms.plugins.functions import PluginEstimator, PluginSurrogate, load_functions
from rlctl.engine.algorithms.plugins.step import run_plugin_step
from rlctl.engine.algorithms.rollouts import flatten, step_output, without_errors
from rlctl.engine.algorithms.staleness import add_staleness, probe_logprob_gap, staleness_metrics
from rlctl.engine.algorithms.step import Step, StepOutput
from rlctl.engine.algorithms.updates import add_logprobs, update_policy
from rlctl.engine.losses.advantages import advantages
from rlctl.engine.losses.base import Loss
from rlctl.engine.losses.policy import PolicyLoss, kl
from rlctl.run.events import TRUNCATED_FINISHES
from rlctl.run.folder import RunFolder

Settings = TypeVar("Settings", bound=PolicyGradientSettings)


class PolicyGradient(Algorithm[Settings]):
    """A step is `collect`, then `learn`.

    `plugin.step` replaces `collect`, `plugin.advantage` the estimator, and `plugin.loss` the surrogate.
    """

    def __init__(self, folder: RunFolder, recipe: Recipe, runtime: Runtime) -> None:
        super().__init__(folder, recipe, runtime)
        functions = load_functions(recipe.plugin, folder.code)
        self.plugin_step = functions.get("step")
        self.surrogate = PluginSurrogate(functions["loss"]) if "loss" in functions else None
        self.plugin_advantage: PluginEstimator | None = None
        if "advantage" in functions:
            self.plugin_advantage = PluginEstimator(
                functions["advantage"], recipe.algorithm.group_size(recipe)
            )

    async def step(self, step: Step[Settings]) -> StepOutput:
        if step.recipe.rollout.max_staleness_steps:
            return await self._asynchronous_step(step)
        if self.plugin_step:
            next_prompts = partial(self.next_prompts, step.recipe)
            run = Run(self.context, self.runtime.chat, step, self.state.get("plugin", {}), next_prompts)
            experience, self.state["plugin"] = await run_plugin_step(self.plugin_step, run)
        else:
            experience = await self.collect(step)
        metrics = experience.metrics | await self.learn(step, experience)
        return step_output(experience.groups, metrics | self.epoch_metric)

    async def _asynchronous_step(self, step: Step[Settings]) -> StepOutput:
        """The same step, which also reports its staleness and its gap, even if it trains on nothing."""
        probe = await probe_logprob_gap(self.runtime, step, self.prompts[step.number % len(self.prompts)])
        experience = await self.collect(step)
        add_staleness(step, flatten(experience.groups))
        metrics = experience.metrics | await self.learn(step, experience)
        metrics |= pooled_gap(probe, metrics) | staleness_metrics(
            experience.rollouts or flatten(experience.groups)
        )
        return step_output(experience.groups, metrics | self.epoch_metric)

    async def collect(self, step: Step[Settings]) -> Experience:
        """Generate and score completions, and choose those to train on."""
        raise NotImplementedError

    async def learn(self, step: Step[Settings], experience: Experience) -> dict[str, float]:
        """Train on the chosen completions, and return the metrics."""
        return await self.update_policy(step, experience.rollouts)

    async def update_policy(
        self,
        step: Step[Settings],
        rollouts: list[Rollout],
        loss: Loss | None = None,
        has_gradient: Callable[[Rollout], bool] = lambda rollout: True,
    ) -> dict[str, float]:
        """Train on completions that have their advantages. The default loss is the recipe's policy loss."""
        return await update_policy(
            self.context,
            step,
            rollouts,
            loss or PolicyLoss(step.settings, step.recipe.rollout.scored_sampling, self.surrogate),
            self.learning_rates(step),
            aggregation=step.settings.aggregation,
            needs_reference=step.settings.has_kl_loss,
            has_gradient=has_gradient,
            is_masked=partial(_is_masked, step.settings),
        )

    async def token_rewards(
        self, step: Step[Settings], rollouts: Sequence[Rollout]
    ) -> tuple[list[Tensor], dict[str, float]]:
        """Return each token's reward, and metrics. The last token gets the score, and each its KL penalty."""
        settings = step.settings
        metrics = {}
        rewards = [torch.zeros(rollout.trajectory.sampled_count, dtype=torch.float64) for rollout in rollouts]
        if settings.has_kl_penalty:
            sampling = step.recipe.rollout.scored_sampling
            await add_logprobs(self.context, "reference", "reference_logprob", rollouts, sampling)
            divergences = []
            for rollout in rollouts:
                arrays = rollout.trajectory.arrays
                log_ratio = torch.tensor(arrays["sampler_logprob"] - arrays["reference_logprob"]).double()
                if _is_masked(settings, rollout):
                    log_ratio.zero_()
                divergences.append(kl(settings.kl_estimator, log_ratio))
            rewards = [-settings.kl_coef * divergence for divergence in divergences]
            metrics["kl"] = torch.cat(divergences).mean().item()
        for reward, rollout in zip(rewards, rollouts, strict=True):
            reward[-1] += rollout.score.reward or 0.0
        return rewards, metrics

    async def assign_advantages(
        self, step: Step[Settings], estimator: Estimator, groups: Groups
    ) -> tuple[list[Rollout], dict[str, float]]:
        """Set advantages within groups. Return the completions whose reward did not fail, and metrics."""
        rollouts = without_errors(flatten(groups))
        if not rollouts:
            return [], {}
        rewards, metrics = await self.token_rewards(step, rollouts)
        grouped = by_group(groups, rewards)
        if self.plugin_advantage:
            set_advantages(rollouts, self.plugin_advantage(grouped))
        else:
            set_advantages(rollouts, advantages(estimator, grouped, step.settings.advantage_epsilon))
        # As in TRL, a completion to which no reward applies still counts for the loss's other terms.
        unscored = [rollout for rollout in flatten(groups) if rollout.score.unscored]
        set_advantages(unscored, [torch.zeros((), dtype=torch.float64)] * len(unscored))
        return [rollout for rollout in flatten(groups) if not rollout.score.error], metrics

    def has_learning_signal(self, step: Step[Settings], output: StepOutput, *, rewards_differ: bool) -> bool:
        if self.surrogate and output.metrics.get("grad_norm", 0) != 0:  # a plug-in may need no advantage
            return True
        unmasked = (rollout for rollout in flatten(output.groups) if not _is_masked(step.settings, rollout))
        if not any(rollout.advantage for rollout in unmasked):
            return False
        if step.recipe.plugin.gives_advantages:
            return True
        # A critic, a KL penalty or a missing baseline turns equal rewards into advantages.
        if step.settings.has_group_baseline:
            return output.metrics["zero_variance_fraction"] < 1
        return rewards_differ


def _is_masked(settings: PolicyGradientSettings, rollout: Rollout) -> bool:
    return settings.masks_truncated and rollout.trajectory.finish in TRUNCATED_FINISHES
