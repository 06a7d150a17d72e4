"""GRPO and its variants: sample a group for each prompt, and move towards its better completions."""

from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.engine.algorithms.context import Groups, Rollout
from rlctl.engine.algorithms.experience import Experience
from rlctl.engine.algorithms.policy_gradient import PolicyGradient
from rlctl.engine.algorithms.rollouts import flatten, rewards_vary
from rlctl.engine.algorithms.step import Step
from rlctl.engine.losses.advantages import overlong_penalty


class Grpo(PolicyGradient[GrpoSettings]):
    async def collect(self, step: Step[GrpoSettings]) -> Experience:
        settings, batch_size = step.settings, step.recipe.rollout.prompts_per_step
        sampled: Groups = []
        batch: Groups = []
        for round in range(1 + settings.resample_rounds):  # DAPO's dynamic sampling
            groups = await self.sample(step, round)
            sampled += groups
            # The filter comes before the penalty, which would make a group that is all wrong vary by length.
            batch += [group for group in groups if rewards_vary(group) or not settings.resample_rounds]
            if settings.overlong_buffer_tokens:
                _add_overlong_penalty(step, groups)
            if len(batch) >= batch_size:
                break
        batch = batch[:batch_size]

        rollouts, metrics = await self.assign_advantages(step, settings.estimator, batch)
        if settings.resample_rounds:
            metrics |= {"groups/sampled": len(sampled), "groups/kept": len(batch)}
        return Experience(sampled, rollouts, metrics)

    async def learn(self, step: Step[GrpoSettings], experience: Experience) -> dict[str, float]:
        has_other_terms = self.surrogate or step.settings.entropy_coef or step.settings.has_kl_loss

        def has_gradient(rollout: Rollout) -> bool:
            return bool(has_other_terms or rollout.trajectory.arrays["advantage"].any())

        return await self.update_policy(step, experience.rollouts, has_gradient=has_gradient)


def _add_overlong_penalty(step: Step[GrpoSettings], groups: Groups) -> None:
    limit, buffer = step.recipe.rollout.max_response_tokens, step.settings.overlong_buffer_tokens
    for rollout in flatten(groups):
        length, agent = rollout.trajectory.response_length, rollout.trajectory.agent
        if agent:  # the limit is for each of its completions
            length = max((call.completion_tokens for call in agent.calls), default=0)
        penalty = overlong_penalty(length, limit, buffer)
        rollout.score = rollout.score.plus("overlong", penalty)
