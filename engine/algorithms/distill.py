"""On-policy distillation: the policy generates, and moves towards a teacher's distribution at each token."""

from collections.abc import Sequence
from dataclasses import replace

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Groups, Rollout
from rlctl.engine.algorithms.evaluation import by_eval_set, eval_metrics
from rlctl.engine.algorithms.experience import Experience
from rlctl.engine.algorithms.policy_gradient import PolicyGradient
from rlctl.engine.algorithms.rollouts import flatten
from rlctl.engine.algorithms.step import Step, StepOutput
from rlctl.engine.algorithms.updates import add_logprobs, add_update_arrays, trajectories_of
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.losses.distillation import DistillLoss, ReverseKl, SampledReverseKl


class Distill(PolicyGradient[DistillSettings]):
    signal_description = "an advantage from the plug-in's step"

    async def collect(self, step: Step[DistillSettings]) -> Experience:
        groups = await self.sample(step)
        for rollout in flatten(groups):  # a completion whose reward failed still learns from its teacher
            rollout.add_arrays(advantage=0.0)
        metrics: dict[str, float] = {}
        if step.settings.task_rewards:
            _, metrics = await self.assign_advantages(step, step.settings.estimator, groups)
        return Experience(groups, _with_completions(groups), metrics)

    async def learn(self, step: Step[DistillSettings], experience: Experience) -> dict[str, float]:
        settings, recipe, rollouts = step.settings, step.recipe, experience.rollouts
        _assign_teachers(recipe, rollouts)
        loss = DistillLoss(
            settings, recipe.rollout.scored_sampling, self.surrogate, settings.has_task_loss(recipe)
        )
        if not loss.comparison:
            await self._add_teacher_logprobs(rollouts)
        return await self.update_policy(step, rollouts, loss)

    def has_learning_signal(
        self, step: Step[DistillSettings], output: StepOutput, *, rewards_differ: bool
    ) -> bool:
        return output.metrics["trained_tokens"] > 0

    async def evaluate(self, step: Step[DistillSettings], prompts: Sequence[Prompt]) -> StepOutput:
        """Add the reverse KL divergence from the teachers. It ranks checkpoints if there is no reward."""
        output = await super().evaluate(step, prompts)
        rollouts = _with_completions(output.groups)
        if not rollouts:  # every episode is an error, which fails the run
            return output
        _assign_teachers(step.recipe, rollouts)
        has_server = any(teacher.is_server for teacher in step.recipe.teacher)
        if has_server:
            await self._add_teacher_logprobs(rollouts)
        loss = SampledReverseKl() if has_server else ReverseKl()
        metrics = dict(output.metrics)
        total, tokens = 0.0, 0
        for name, subset in by_eval_set(rollouts, lambda rollout: rollout.prompt).items():
            measured = await self.context.train_step(trajectories_of(subset), loss, lr=None)
            add_update_arrays(subset, measured)
            count = sum(map(len, measured.logprobs))
            metrics |= eval_metrics(name, {"divergence": measured.sums["loss"] / count})
            total += measured.sums["loss"]
            tokens += count
        divergence = total / tokens
        score = -divergence if output.score is None else output.score
        return replace(output, metrics=metrics | {"eval/divergence": divergence}, score=score)

    async def _add_teacher_logprobs(self, rollouts: list[Rollout]) -> None:
        by_teacher: dict[str, list[Rollout]] = {}
        for rollout in rollouts:
            by_teacher.setdefault(rollout.trajectory.teacher, []).append(rollout)
        await gather_or_cancel(
            add_logprobs(self.context, name, "teacher_logprob", by_teacher[name])
            for name in sorted(by_teacher)
        )


def _with_completions(groups: Groups) -> list[Rollout]:
    """Leave out the episodes whose agent failed before it received a completion."""
    return [rollout for rollout in flatten(groups) if rollout.trajectory.segments]


def _assign_teachers(recipe: Recipe, rollouts: list[Rollout]) -> None:
    for rollout in rollouts:
        teacher = recipe.teacher_of(rollout.prompt.columns) or ""
        rollout.trajectory = replace(rollout.trajectory, teacher=teacher)
