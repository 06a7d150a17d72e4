"""GRPO and its relatives: sample groups, compare the replies in each, and move towards the better ones."""

from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.advantages import Estimate, assign_group_advantages
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Groups, Rollout, StepOutput, TrainingContext
from rlctl.engine.algorithms.rollouts import flat, step_output, varies
from rlctl.engine.algorithms.updates import update_policy
from rlctl.engine.losses.advantages import overlong_penalty
from rlctl.engine.losses.policy import PolicyLoss, Surrogate


class Grpo(Algorithm):
    # A plug-in sets these, in place of the recipe's estimator and loss.
    estimate: Estimate | None = None
    surrogate: Surrogate | None = None

    async def step(self, context: TrainingContext, recipe: Recipe, step: int) -> StepOutput:
        settings, wanted = recipe.algorithm, recipe.rollout.prompts_per_step
        assert isinstance(settings, GrpoSettings)
        sampled: Groups = []
        kept: Groups = []
        for round in range(1 + settings.resample_rounds):
            groups = await self.sample(context, recipe, step, round)
            sampled += groups
            # The filter comes before the penalty, which would make a group that is all wrong vary by length.
            kept += [group for group in groups if varies(group) or not settings.resample_rounds]
            if settings.overlong_buffer_tokens:
                _penalise_overlong(
                    groups, recipe.rollout.max_response_tokens, settings.overlong_buffer_tokens
                )
            if len(kept := kept[:wanted]) == wanted:
                break

        rollouts, metrics = await assign_group_advantages(
            context, recipe, self.estimate or settings.estimator, kept
        )
        metrics |= await self.learn(context, recipe, step, rollouts)
        if settings.resample_rounds:
            metrics |= {"groups/sampled": len(sampled), "groups/kept": len(kept)}
        return step_output(sampled, metrics | self.epoch)

    async def learn(
        self, context: TrainingContext, recipe: Recipe, step: int, rollouts: list[Rollout]
    ) -> dict[str, float]:
        """From replies that have their advantages."""
        settings = recipe.algorithm
        assert isinstance(settings, GrpoSettings)
        all_count = self.surrogate or settings.entropy_coef or (settings.kl_coef and settings.kl_in == "loss")

        def adds_to_the_gradient(one: Rollout) -> bool:
            return bool(all_count or one.trajectory.arrays["advantage"].any())

        loss = PolicyLoss(settings, recipe.rollout.temperature, self.surrogate)
        lr = self.learning_rate(recipe, step)
        return await update_policy(context, recipe, step, rollouts, loss, adds_to_the_gradient, lr=lr)


def _penalise_overlong(groups: Groups, limit: int, buffer: int) -> None:
    for rollout in flat(groups):
        penalty = overlong_penalty(rollout.trajectory.response_length, limit, buffer)
        rollout.score = rollout.score.plus("overlong", penalty)
