"""The settings and rules of self-play."""

from collections.abc import Iterator
from typing import Annotated, Literal, get_args

from pydantic import Field

from rlctl.config.algorithms.base import ON_POLICY_KEYS
from rlctl.config.algorithms.policy_gradient import PolicyGradientSettings
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.config.schema.task_types import TaskType
from rlctl.errors import BadInput
from rlctl.fields import DataPath, Share, UnusedKeys, has_duplicates


class SelfPlaySettings(PolicyGradientSettings):
    """Self-play: the policy proposes tasks about Python programs, and solves them. It needs no data."""

    type: Literal["selfplay"]
    task_types: Annotated[list[TaskType], Field(min_length=1)] = list(get_args(TaskType))
    """The task types. Each gets `rollout.prompts_per_step` prompts to propose, and as many to solve."""
    seed_tasks: DataPath | None = None
    """A data file of tasks to start from. The default is the identity function."""
    references: Annotated[int, Field(ge=0, le=100)] = 6
    """The number of earlier tasks that a proposer is shown, as far as they fit `data.max_prompt_tokens`."""
    attempts: Annotated[int, Field(ge=2, le=1024)] = 8
    """The number of attempts that measure a proposal's solve rate. They are not trained on."""
    induction_inputs: Annotated[int, Field(ge=2, le=100)] = 10
    """The number of inputs in an induction task. The solver sees the first half."""
    keep: Literal["all", "not_trivial", "learnable"] = "all"
    """The valid tasks that enter a buffer: all, those not always solved, or those sometimes solved."""
    buffer_tasks: Annotated[int, Field(ge=1, le=2**17)] = 16384
    """The capacity of each task type's buffer. A full buffer drops its oldest task."""
    composite_share: Share = 0.0
    """The share of deduction and abduction proposals that must call stored functions."""
    composite_functions: Annotated[int, Field(ge=1, le=16)] = 3
    """The largest number of stored functions that a composite proposal must call."""
    train_proposer: bool = True
    """With `false`, only the solver's completions are trained on."""

    implementation = "rlctl.engine.algorithms.selfplay.algorithm:SelfPlay"
    template = {
        "algorithm": {"references": 1, "induction_inputs": 2, "attempts": 6},
        "data": {"max_prompt_tokens": 384},
        "priming": {"data": "builtin:selfplay-format", "steps": 30, "lr": 2e-4},
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 2, "max_response_tokens": 64},
        "train": {"steps": 36, "lr": 1e-5},
    }
    reads = ON_POLICY_KEYS | {"priming"}
    alternatives = {
        "train.batch_size": "rollout.prompts_per_step",
        "train.epochs": "train.steps",
        "data.train": "algorithm.seed_tasks",
    }
    fixed_keys = ("seed_tasks", "task_types")
    makes_own_prompts = True
    takes_tools = False
    needs_sandbox = True

    def needs_reward(self, recipe: BaseRecipe) -> bool:
        return bool(recipe.data.eval)

    def completions_per_step(self, recipe: BaseRecipe) -> int:
        return super().completions_per_step(recipe) * len(self.task_types) * self.attempts

    def group_size(self, recipe: BaseRecipe) -> int:
        return recipe.rollout.prompts_per_step * recipe.rollout.samples_per_prompt

    def check(self, recipe: BaseRecipe) -> None:
        if recipe.plugin.step:
            cause = "a plug-in step samples the rows of the data, and self-play has no rows"
            raise BadInput("plugin.step", cause, "Use plugin.advantage or plugin.loss.")
        super().check(recipe)
        if self.group_size(recipe) == 1 and not recipe.plugin.advantage:
            raise BadInput(
                "rollout.prompts_per_step",
                "one completion for each task type and role has no baseline, so every advantage would be 0",
                "Raise it.",
            )
        if has_duplicates(self.task_types):
            raise BadInput("algorithm.task_types", "a task type is given twice", "Give each type once.")

    def unused_keys(self, recipe: BaseRecipe) -> Iterator[UnusedKeys]:
        yield from super().unused_keys(recipe)
        if not self.composite_share:
            yield UnusedKeys("algorithm", "composite_functions", "algorithm.composite_share is 0")
        if "induction" not in self.task_types:
            yield UnusedKeys("algorithm", "induction_inputs", "there are no induction tasks")
