"""What the loop asks of an algorithm, and what most of them answer."""

import asyncio
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Groups, StepOutput, TrainingContext
from rlctl.engine.algorithms.evaluation import evaluate
from rlctl.engine.algorithms.rollouts import roll_out
from rlctl.engine.algorithms.schedule import Decay
from rlctl.engine.common.trajectory import Key
from rlctl.engine.data.prompts import Prompt, Prompts
from rlctl.run.folder import RunFolder


class Algorithm:
    """The base of every algorithm. Each `recipe` has the live edits that are in force."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.prompts = folder, Prompts(folder.prompts("train"))
        self.state: dict[str, Any] = {"prompts_drawn": 0}
        """All that it remembers between steps, as JSON values. A checkpoint saves and restores it."""
        self._ahead: dict[int, asyncio.Task[Groups]] = {}

    def files(self) -> dict[str, bytes]:
        """For a checkpoint, by name: what it remembers that is too large for `state`."""
        return {}

    def restore(self, checkpoint: Path | None) -> None:
        """Take those back. With no checkpoint, the run begins."""

    async def step(self, context: TrainingContext, recipe: Recipe, step: int) -> StepOutput:
        raise NotImplementedError

    async def evaluate(
        self, context: TrainingContext, recipe: Recipe, prompts: Sequence[Prompt], step: int
    ) -> StepOutput:
        return await evaluate(context, recipe, prompts, step)

    @property
    def at_milestone(self) -> bool:
        """Whether the last step is to be evaluated and saved, whatever the recipe's intervals."""
        return False

    def is_finished(self, recipe: Recipe, step: int) -> bool:
        return step >= recipe.steps

    def follow_schedule(self, recipe: Recipe, step: int) -> None:
        """Note the run's length and schedule before a step, so that a change makes no jump in the rate."""
        step, steps = step - recipe.sft_warmup_steps, recipe.steps - recipe.sft_warmup_steps
        decay = Decay(*self.state.get("decay", (recipe.train.schedule, steps)))
        self.state["decay"] = list(decay.continued(recipe.train, step, steps))

    def learning_rate(self, recipe: Recipe, step: int) -> float:
        return Decay(*self.state["decay"]).learning_rate(recipe.train, step - recipe.sft_warmup_steps)

    def clean_up(self) -> None:
        """Delete what was stored only for resuming. The run has succeeded, and its record is on the disk."""

    async def discard_ahead(self) -> None:
        """Let what is being sampled ahead end, and forget it. Its rows are sampled again."""
        await asyncio.gather(*self._ahead.values(), return_exceptions=True)
        self._ahead.clear()

    async def close(self) -> None:
        for batch in self._ahead.values():
            batch.cancel()
        await self.discard_ahead()

    def draw(self, recipe: Recipe, count: int, start: int | None = None) -> list[Prompt]:
        """The next rows, or those from an earlier `start` again."""
        start = self._set_aside(count) if start is None else start
        return self.prompts.draw(start, count, recipe.seed if recipe.data.shuffle else None)

    def _set_aside(self, count: int) -> int:
        self.state["prompts_drawn"] += count
        return int(self.state["prompts_drawn"] - count)

    async def sample(self, context: TrainingContext, recipe: Recipe, step: int, round: int = 0) -> Groups:
        """Rewarded replies to the next rows. Later steps' are begun too, as far as they may be stale.

        Only their rows are in the state, so a resumed run samples them again, from its own weights.
        """
        rollout, count = recipe.rollout, recipe.rollout.prompts_per_step

        def batch(step: int, start: int | None) -> Coroutine[Any, Any, Groups]:
            key, limit = Key(recipe.seed, "train", step, round), rollout.max_response_tokens
            prompts = self.draw(recipe, count, start)
            return roll_out(context, prompts, key, rollout.samples_per_prompt, limit, rollout.temperature)

        if round or not (rollout.max_staleness_steps or self.state.get("rows_ahead")):
            return await batch(step, None)
        await context.sync_weights()  # now, since in a moment the trainers are busy
        starts = self.state.setdefault("rows_ahead", {})
        for later in range(step, min(step + rollout.max_staleness_steps, recipe.steps) + 1):
            if str(later) not in starts:
                starts[str(later)] = self._set_aside(count)
            if later not in self._ahead:
                self._ahead[later] = asyncio.create_task(batch(later, starts[str(later)]))
        del starts[str(step)]
        return await self._ahead.pop(step)

    @property
    def epoch(self) -> dict[str, float]:
        return {"epoch": self.state["prompts_drawn"] / len(self.prompts)}
