"""GRPO and its relatives: sample groups, compare the replies in each, and move towards the better ones."""

from rlctl import recipe_algorithms
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.credit import compare_replies
from rlctl.engine.algorithms.rollouts import flat, outcome_of, varies
from rlctl.engine.algorithms.updates import improve
from rlctl.engine.algorithms.verbs import Groups, Outcome, Rollout, Verbs
from rlctl.engine.losses.advantages import overlong_penalty
from rlctl.engine.losses.policy import PolicyLoss
from rlctl.recipe import Recipe


class Grpo(Algorithm):
    async def step(self, verbs: Verbs, recipe: Recipe, step: int) -> Outcome:
        settings, wanted = recipe.algorithm, recipe.rollout.prompts_per_step
        assert isinstance(settings, recipe_algorithms.Grpo)
        sampled: Groups = []
        kept: Groups = []
        for round in range(1 + settings.resample_rounds):
            groups = await self.sample(verbs, recipe, step, round)
            for one in flat(groups) if (buffer := settings.overlong_buffer_tokens) else ():
                length, limit = one.trajectory.response_length, recipe.rollout.max_response_tokens
                one.score = one.score.plus("overlong", overlong_penalty(length, limit, buffer))
            sampled += groups
            kept += [group for group in groups if varies(group) or not settings.resample_rounds]
            if len(kept := kept[:wanted]) == wanted:
                break

        def adds_to_the_gradient(one: Rollout) -> bool:
            in_loss = settings.entropy_coef or (settings.kl_coef and settings.kl_in == "loss")
            return bool(in_loss or one.trajectory.arrays["advantage"].any())

        rollouts, metrics = await compare_replies(verbs, recipe, settings.estimator, kept)
        loss = PolicyLoss(settings, recipe.rollout.temperature)
        metrics |= await improve(verbs, recipe, step, rollouts, loss, adds_to_the_gradient)
        if settings.resample_rounds:
            metrics |= {"groups/sampled": len(sampled), "groups/kept": len(kept)}
        return outcome_of(sampled, metrics | self.epoch)
