"""Self-distillation: the teacher is a moving average of the model, with more to go on in its prompt."""

import math
from collections import Counter
from dataclasses import replace

from rlctl.config.algorithms.sdpo import SdpoSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Rollout, StepOutput, TrainingContext
from rlctl.engine.algorithms.rollouts import step_output
from rlctl.engine.algorithms.success import PassMark, strict_pass_mark
from rlctl.engine.algorithms.updates import update_policy
from rlctl.engine.losses.distillation import SdpoLoss
from rlctl.rewards.types import fill_template, without_thinking
from rlctl.run.events import CUT_SHORT
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan


class Sdpo(Algorithm):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._positions = Plan.read(folder.plan).model.positions or math.inf

    async def step(self, context: TrainingContext, recipe: Recipe, step: int) -> StepOutput:
        settings = recipe.algorithm
        assert isinstance(settings, SdpoSettings)
        groups, taught, kinds = await self.sample(context, recipe, step), list[Rollout](), Counter[str]()
        mark = strict_pass_mark(recipe)
        for group in groups:
            successes = [rollout for rollout in group if _succeeded(settings, mark, rollout)]
            for one in group:
                kind, prompt = _teachers_prompt(context, settings, one, successes)
                room = min(
                    settings.max_teacher_prompt_tokens, self._positions - one.trajectory.response_length
                )
                if kind != "nothing" and not 0 < len(prompt or ()) <= room:
                    kind, prompt = "unfit", None
                kinds[kind] += 1
                if prompt:
                    one.trajectory = replace(one.trajectory, teacher="average", teacher_prompt=prompt)
                    taught.append(one)
        loss = SdpoLoss(settings, recipe.rollout.temperature)
        metrics = await update_policy(
            context, recipe, step, taught, loss, lr=self.learning_rate(recipe, step)
        )
        await context.update_ema("average", settings.teacher_rate)
        for kind in ("solution", "feedback", "nothing", "unfit"):
            metrics[f"sdpo/{kind}"] = kinds[kind] / kinds.total()
        return step_output(groups, metrics | self.epoch)


def _succeeded(settings: SdpoSettings, mark: PassMark, rollout: Rollout) -> bool:
    score = rollout.score
    if score.reward is None or rollout.trajectory.finish in CUT_SHORT:
        return False
    if settings.success_score is None:
        return mark.is_met(score.parts[mark.reward])
    return score.reward >= settings.success_score


def _teachers_prompt(
    context: TrainingContext, settings: SdpoSettings, one: Rollout, successes: list[Rollout]
) -> tuple[str, list[int] | None]:
    """What the teacher is shown, and its prompt if it is shown anything. Of several successes, the best."""
    solutions = [
        (other.score.reward or 0.0, text)
        for other in successes
        if other is not one
        if (text := without_thinking(context.case(other.prompt, other.trajectory)).strip())
    ]
    kind, hint = (
        ("solution", max(solutions, key=lambda pair: pair[0])[1])
        if solutions
        else ("feedback", one.score.feedback)
    )
    if not hint:
        return "nothing", None
    messages = [*one.prompt.messages]
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    template = settings.solution_template if solutions else settings.feedback_template
    content = fill_template(
        template, prompt=messages[last].get("content") or "", **{kind: context.escape_special_tokens(hint)}
    )
    messages[last] = messages[last] | {"content": content}
    return kind, context.render(messages, one.prompt)
