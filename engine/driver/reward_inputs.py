"""Describes a run's completions for its rewards."""

from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.chat_text import reward_input
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.rewards.trainer_state import trainer_state
from rlctl.engine.rewards.trl_form import with_trl_form
from rlctl.rewards.types import RewardInput
from rlctl.run.plan import Plan


class RewardInputs:
    def __init__(self, plan: Plan, renderer: Renderer, tools: list[Any], *, needs_trl_form: bool) -> None:
        """`tools` are the schemas of the recipe's tools."""
        self._plan = plan
        self._renderer = renderer
        self._tools = tools
        self._needs_trl_form = needs_trl_form
        self._batch_recipes: dict[int, Recipe] = {}
        """The recipe at the time when each step's batch was begun. A prefetched batch may be scored before or
        after a later edit."""
        self.begin(0, plan.recipe, 0)

    def begin(self, step: int, recipe: Recipe, rows_drawn: int) -> None:
        """Note the step or the evaluation that begins, with the recipe as it has been edited."""
        self._step = step
        self._recipe = recipe
        self._rows_drawn = rows_drawn
        if step:
            begun = range(step, step + recipe.rollout.max_staleness_steps + 1)
            self._batch_recipes = {number: self._batch_recipes.get(number, recipe) for number in begun}

    def __call__(self, prompt: Prompt, trajectory: Trajectory) -> RewardInput:
        sample = reward_input(prompt, trajectory)
        if not self._needs_trl_form:
            return sample
        state = self._state_for(trajectory.key)
        return with_trl_form(sample, trajectory, self._renderer, self._tools, self._plan.column_names, state)

    def _state_for(self, key: Key) -> dict[str, Any]:
        """The key decides the step, since a prefetched batch is scored during an earlier step."""
        recipe, rows = self._recipe, self._plan.rows
        if key.purpose != "evaluate":
            recipe = self._batch_recipes.get(key.step, recipe)
        steps = recipe.steps or self._plan.steps
        # The keys of `rft` have no step.
        done = self._step if key.purpose == "evaluate" else (key.step or self._step) - 1
        if not rows:
            return trainer_state(recipe, done, steps)
        if not recipe.algorithm.is_on_policy:
            epochs = self._rows_drawn / rows
            return trainer_state(recipe, done, steps, epochs, recipe.train.epochs or epochs)
        epochs_per_step = recipe.rollout.prompts_per_step / rows
        warmup = recipe.sft_warmup_steps
        epochs = recipe.train.epochs or (steps - warmup) * epochs_per_step
        return trainer_state(recipe, done, steps, max(0, done - warmup) * epochs_per_step, epochs)
