"""The settings and rules of self-distillation (SDPO)."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from rlctl.config.algorithms.base import (
    REWARDED_TEMPLATE,
    AlgorithmSettings,
    Models,
)
from rlctl.config.algorithms.policy_gradient import (
    ONE_UPDATE,
)
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.errors import BadInput
from rlctl.fields import Count, Share, Text, UnusedKeys, Whole


class SdpoSettings(AlgorithmSettings):
    """Self-distillation: the teacher is an EMA of the policy that sees a success or the reward's feedback."""

    type: Literal["sdpo"]
    success_score: float | None = None
    """A finished completion with at least this total reward is shown to the teacher of the others in its
    group. By default the completion must pass the reward that checks the answer, whatever the others add."""
    solution_template: Text = "{prompt}\n\nHere is a correct reply:\n\n{solution}\n\nNow reply yourself."
    """The teacher's version of the last user message, if another completion in the group succeeded."""
    feedback_template: Text = "{prompt}\n\nAn earlier reply got this feedback:\n\n{feedback}\n\nReply again."
    """The teacher's version of the last user message, if no other completion succeeded."""
    max_teacher_prompt_tokens: Count = 8192
    """A completion whose teacher's prompt would be longer is counted, and not trained on."""
    top_k: Whole = 100
    """Both distributions are cut to the student's top k tokens, plus a tail bucket. 0 keeps all tokens."""
    jsd_alpha: Share = 0.5
    """The teacher's share of the mixture. 0 means the forward KL divergence, and 1 the reverse."""
    max_ratio: Annotated[float, Field(ge=1)] = 2.0
    """The cap on a token's importance weight."""
    correction: Literal["auto", "none"] = "auto"
    """With `auto`, the importance weight also corrects for the gap between sampler and trainer."""
    teacher_rate: Share = 0.05
    """The rate of the EMA. After each step, `teacher += teacher_rate * (policy - teacher)`."""

    implementation = "rlctl.engine.algorithms.sdpo:Sdpo"
    template = {"algorithm": {"teacher_rate": 0.05}, **REWARDED_TEMPLATE}

    @property
    def models(self) -> Models:
        return Models(weight_copies=("average",))

    @property
    def uses_pass_score(self) -> bool:
        return self.success_score is None

    def check(self, recipe: BaseRecipe) -> None:
        has_feedback = any(reward.gives_feedback for reward in recipe.reward)
        if recipe.rollout.samples_per_prompt == 1 and not has_feedback:
            raise BadInput(
                "rollout.samples_per_prompt",
                "the teacher would have nothing to see: no other completion, and no reward with feedback",
                "Sample 2 or more, or use a Python reward that returns `feedback`.",
            )
        for name, template in (("solution", self.solution_template), ("feedback", self.feedback_template)):
            if f"{{{name}}}" not in template:
                cause = f"the teacher would never see the {name}"
                raise BadInput(f"algorithm.{name}_template", cause, f"Put {{{name}}} in the template.")

    def unused_keys(self, recipe: BaseRecipe) -> Iterator[UnusedKeys]:
        if recipe.train.total_updates_per_step == 1 and self.correction == "none":
            yield UnusedKeys("algorithm", "max_ratio", ONE_UPDATE)
