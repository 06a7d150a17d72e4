"""The base class of algorithms: the interface that the training loop calls, and its defaults."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Groups, Runtime
from rlctl.engine.algorithms.evaluation import generate_eval_groups, summarize_evaluation
from rlctl.engine.algorithms.rollouts import flatten, generate_groups, require_a_score
from rlctl.engine.algorithms.schedule import Decay
from rlctl.engine.algorithms.step import Settings, Step, StepOutput
from rlctl.engine.common.trajectory import Key
from rlctl.engine.data.prompts import Prompt, Prompts
from rlctl.run.folder import RunFolder


class Algorithm(Generic[Settings]):
    """A subclass names its settings, as in `Algorithm[SdpoSettings]`, and implements `step`."""

    signal_description = "a non-zero advantage"
    """What a sample needs for `has_learning_signal`, in the words of the error that a run ends with."""

    def __init__(self, folder: RunFolder, recipe: Recipe, runtime: Runtime) -> None:
        self.folder = folder
        self.runtime = runtime
        self.context = runtime.context
        self.prompts = Prompts(folder.prompts("train"))
        self.state: dict[str, Any] = {"prompts_drawn": 0}
        """Everything that lasts between steps, as JSON values. A checkpoint saves and restores it."""
        self._prefetched: dict[int, asyncio.Task[Groups]] = {}

    async def step(self, step: Step[Settings]) -> StepOutput:
        raise NotImplementedError

    async def evaluate(self, step: Step[Settings], prompts: Sequence[Prompt]) -> StepOutput:
        groups = await generate_eval_groups(self.context, step.recipe, prompts, step.number)
        return summarize_evaluation(groups, step.recipe)

    def has_learning_signal(self, step: Step[Settings], output: StepOutput, *, rewards_differ: bool) -> bool:
        """Whether a step had anything to learn from. `rewards_differ` covers all steps so far."""
        return output.metrics.get("trained_tokens", 1) > 0

    @property
    def at_milestone(self) -> bool:
        """Whether the latest step must be evaluated and saved, whatever the recipe's intervals."""
        return False

    def is_finished(self, step: Step[Settings]) -> bool:
        return step.number >= step.recipe.steps

    def checkpoint_files(self) -> dict[str, bytes]:
        """Return the state that is too large for `state`, by file name."""
        return {}

    def restore(self, checkpoint: Path | None) -> None:
        """Load the `checkpoint_files`. A run that is starting has no checkpoint."""

    def clean_up(self) -> None:
        """Delete what was stored only for resuming. The run has succeeded, and its journal is on disk."""

    def update_schedule(self, step: Step[Settings]) -> None:
        """Record the run's length and schedule before a step, so that an edit causes no jump in the rate."""
        train = step.recipe.train
        steps = (step.recipe.steps - step.recipe.sft_warmup_steps) * train.schedule_units_per_step
        first = Decay(train.schedule, steps, units_per_step=train.schedule_units_per_step)
        decay = Decay(*self.state.get("decay", first))
        self.state["decay"] = list(decay.continued(train, _place_in_schedule(step), steps))

    def learning_rates(self, step: Step[Settings]) -> list[float]:
        """Return the learning rate of each of a step's optimizer updates."""
        train, decay = step.recipe.train, Decay(*self.state["decay"])
        first, count = _place_in_schedule(step), train.total_updates_per_step
        if train.schedule_unit == "step":
            return [decay.learning_rate(train, first)] * count
        return [decay.learning_rate(train, first + update) for update in range(count)]

    @property
    def epoch_metric(self) -> dict[str, float]:
        """The metric `epoch`, unless the algorithm draws no rows from a file."""
        drawn = self.state["prompts_drawn"]
        return {"epoch": drawn / len(self.prompts)} if drawn and not self.prompts.is_seeded else {}

    def next_prompts(self, recipe: Recipe, count: int) -> list[Prompt]:
        return self._prompts_at(recipe, self._reserve_rows(count), count)

    def _reserve_rows(self, count: int) -> int:
        start: int = self.state["prompts_drawn"]
        self.state["prompts_drawn"] += count
        return start

    def _prompts_at(self, recipe: Recipe, start: int, count: int) -> list[Prompt]:
        return self.prompts.draw(start, count, recipe.seed if recipe.data.shuffle else None)

    async def sample(self, step: Step[Settings], round: int = 0) -> Groups:
        """Generate and score a group for each of the next rows.

        With `rollout.max_staleness_steps`, this also prefetches the batches of later steps. Only their rows
        are in the state, so a resumed run generates them again, from its own weights.
        """
        recipe = step.recipe
        count, staleness = recipe.rollout.prompts_per_step, recipe.rollout.max_staleness_steps
        if round or not (staleness or self.state.get("rows_ahead")):
            return await self._generate_batch(recipe, step.number, round, self._reserve_rows(count))
        await self.context.sync_weights()  # now, because the train workers are about to be busy
        starts = self.state.setdefault("rows_ahead", {})
        for number in range(step.number, min(step.number + staleness, recipe.steps) + 1):
            if str(number) not in starts:
                starts[str(number)] = self._reserve_rows(count)
            if number not in self._prefetched:
                batch = self._generate_batch(recipe, number, 0, starts[str(number)])
                self._prefetched[number] = asyncio.create_task(batch)
        del starts[str(step.number)]
        return await self._prefetched.pop(step.number)

    async def _generate_batch(self, recipe: Recipe, step: int, round: int, start: int) -> Groups:
        rollout = recipe.rollout
        prompts = self._prompts_at(recipe, start, rollout.prompts_per_step)
        key = Key(recipe.seed, "train", step, round)
        groups = await generate_groups(
            self.context, recipe, prompts, key, rollout.samples_per_prompt, rollout.sampling
        )
        require_a_score(flatten(groups), step)
        return groups

    async def discard_prefetched(self) -> None:
        """Wait for the prefetched batches and drop them. Their rows will be generated again."""
        await asyncio.gather(*self._prefetched.values(), return_exceptions=True)
        self._prefetched.clear()

    async def close(self) -> None:
        for batch in self._prefetched.values():
            batch.cancel()
        await self.discard_prefetched()


def _place_in_schedule(step: Step[Settings]) -> int:
    """Return where a step starts in the schedule, in `train.schedule_unit` and counted from 1."""
    steps_done = step.number - 1 - step.recipe.sft_warmup_steps
    return steps_done * step.recipe.train.schedule_units_per_step + 1
