"""SDPO: the teacher is an EMA of the policy, with a solution or feedback in its prompt."""

import math
from collections import Counter
from dataclasses import replace

from rlctl.config.algorithms.sdpo import SdpoSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.chat_text import reward_input
from rlctl.engine.algorithms.context import Rollout, Runtime
from rlctl.engine.algorithms.rollouts import step_output
from rlctl.engine.algorithms.step import Step, StepOutput
from rlctl.engine.algorithms.success import strict_pass_mark
from rlctl.engine.algorithms.updates import update_policy
from rlctl.engine.losses.distillation import SdpoLoss
from rlctl.rewards.types import fill_template, without_thinking
from rlctl.run.events import TRUNCATED_FINISHES
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan


class Sdpo(Algorithm[SdpoSettings]):
    signal_description = "feedback or a solution for the teacher"

    def __init__(self, folder: RunFolder, recipe: Recipe, runtime: Runtime) -> None:
        super().__init__(folder, recipe, runtime)
        self._context_length = Plan.read(folder.plan).model.positions or math.inf

    async def step(self, step: Step[SdpoSettings]) -> StepOutput:
        groups = await self.sample(step)
        rollouts = []
        hint_kinds = Counter[str]()
        for group in groups:
            successes = [rollout for rollout in group if _succeeded(step, rollout)]
            for rollout in group:
                kind, hint = _hint(rollout, successes)
                if not hint:
                    hint_kinds["nothing"] += 1
                elif prompt := self._teacher_prompt(step.settings, rollout, kind, hint):
                    hint_kinds[kind] += 1
                    rollout.trajectory = replace(rollout.trajectory, teacher="average", teacher_prompt=prompt)
                    rollouts.append(rollout)
                else:
                    hint_kinds["unfit"] += 1

        loss = SdpoLoss(step.settings, step.recipe.rollout.scored_sampling)
        metrics = await update_policy(self.context, step, rollouts, loss, self.learning_rates(step))
        await self.runtime.weights.update_ema("average", step.settings.teacher_rate)
        for kind in ("solution", "feedback", "nothing", "unfit"):
            metrics[f"sdpo/{kind}"] = hint_kinds[kind] / hint_kinds.total()
        return step_output(groups, metrics | self.epoch_metric)

    def _teacher_prompt(
        self, settings: SdpoSettings, rollout: Rollout, kind: str, hint: str
    ) -> list[int] | None:
        """Put the hint in the last user message. Return None if the prompt is rejected or too long."""
        chat = self.runtime.chat
        messages = list(rollout.prompt.messages)
        last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
        template = settings.solution_template if kind == "solution" else settings.feedback_template
        question = messages[last].get("content") or ""
        content = fill_template(template, prompt=question, **{kind: chat.escape_special_tokens(hint)})
        messages[last] = messages[last] | {"content": content}
        tokens = chat.render(messages, rollout.prompt)
        limit = min(
            settings.max_teacher_prompt_tokens, self._context_length - rollout.trajectory.response_length
        )
        return tokens if tokens and len(tokens) <= limit else None


def _succeeded(step: Step[SdpoSettings], rollout: Rollout) -> bool:
    score = rollout.score
    if score.reward is None or rollout.trajectory.finish in TRUNCATED_FINISHES:
        return False
    if step.settings.success_score is None:
        mark = strict_pass_mark(step.recipe, sources=rollout.prompt.origin.sources)
        return mark.reward in score.parts and mark.is_met(score.parts[mark.reward])
    return score.reward >= step.settings.success_score


def _hint(rollout: Rollout, successes: list[Rollout]) -> tuple[str, str | None]:
    """Return the kind and text of the teacher's hint: the best other success, or else the feedback."""
    for success in sorted(successes, key=lambda success: -(success.score.reward or 0.0)):
        solution = without_thinking(reward_input(success.prompt, success.trajectory)).strip()
        if solution and success is not rollout:
            return "solution", solution
    return "feedback", rollout.score.feedback
