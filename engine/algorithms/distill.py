"""On-policy distillation: the model samples, and each of its tokens is held against a teacher's."""

from collections.abc import Sequence
from dataclasses import replace

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.advantages import assign_group_advantages
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Groups, Rollout, StepOutput, TrainingContext
from rlctl.engine.algorithms.rollouts import flat, step_output
from rlctl.engine.algorithms.updates import add_scores, keep_arrays, update_policy
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.losses.distillation import DistillLoss, ReverseKl, SampledReverseKl


class Distill(Algorithm):
    async def step(self, context: TrainingContext, recipe: Recipe, step: int) -> StepOutput:
        settings, metrics = recipe.algorithm, dict[str, float]()
        assert isinstance(settings, DistillSettings)
        groups = await self.sample(context, recipe, step)
        rollouts, loss = _with_teachers(recipe, groups), DistillLoss(settings, recipe.rollout.temperature)
        for one in rollouts:  # one whose reward failed still learns from its teacher
            one.trajectory = one.trajectory.with_arrays(advantage=0.0)
        if settings.task_rewards:
            _, metrics = await assign_group_advantages(context, recipe, settings.estimator, groups)
        if not loss.comparison:
            await _add_teachers_scores(context, rollouts)
        metrics |= await update_policy(
            context, recipe, step, rollouts, loss, lr=self.learning_rate(recipe, step)
        )
        return step_output(groups, metrics | self.epoch)

    async def evaluate(
        self, context: TrainingContext, recipe: Recipe, prompts: Sequence[Prompt], step: int
    ) -> StepOutput:
        outcome = await super().evaluate(context, recipe, prompts, step)
        rollouts = _with_teachers(recipe, outcome.groups)
        if estimated := any(teacher.is_server for teacher in recipe.teacher):
            await _add_teachers_scores(context, rollouts)
        loss = SampledReverseKl() if estimated else ReverseKl()
        measured = await context.measure([one.trajectory for one in rollouts], loss)
        keep_arrays(rollouts, measured)
        divergence = measured.sums["loss"] / sum(map(len, measured.logprobs))
        score = -divergence if outcome.score is None else outcome.score
        return replace(outcome, metrics=outcome.metrics | {"eval/divergence": divergence}, score=score)


async def _add_teachers_scores(context: TrainingContext, rollouts: list[Rollout]) -> None:
    await gather_or_cancel(
        add_scores(
            context, name, "teacher_logprob", [one for one in rollouts if one.trajectory.teacher == name], 1.0
        )
        for name in sorted({one.trajectory.teacher for one in rollouts})
    )


def _with_teachers(recipe: Recipe, groups: Groups) -> list[Rollout]:
    for one in (rollouts := flat(groups)):
        one.trajectory = replace(one.trajectory, teacher=recipe.teacher_of(one.prompt.columns) or "")
    return rollouts
