"""Rejection-sampling fine-tuning: rounds of sample, score, select, train and evaluate.

A step is one optimizer step. The first step of a round also does the sampling and the selection.
"""

import math
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from rlctl.config.algorithms.rft import RftSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Groups, Rollout, Runtime
from rlctl.engine.algorithms.rft import rounds
from rlctl.engine.algorithms.rft.sample_cache import SampleCache
from rlctl.engine.algorithms.rft.sampler import CachedSampler
from rlctl.engine.algorithms.rft.selection import VERDICTS, Candidate, Selector
from rlctl.engine.algorithms.rollouts import RolloutStats
from rlctl.engine.algorithms.schedule import learning_rate
from rlctl.engine.algorithms.step import Step, StepFailed, StepOutput
from rlctl.engine.algorithms.success import PassMark, pass_mark
from rlctl.engine.algorithms.supervised import train_on_examples, trajectory_from_data
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.sources import covers
from rlctl.rewards.types import Score
from rlctl.run.events import MAX_SAMPLES_SHOWN, TRUNCATED_FINISHES, Round
from rlctl.run.folder import RunFolder


class Rft(Algorithm[RftSettings]):
    def __init__(self, folder: RunFolder, recipe: Recipe, runtime: Runtime) -> None:
        super().__init__(folder, recipe, runtime)
        self.state.update(round=0, first_step=1, examples_drawn=0, examples_due=0, best_score=None)

    @property
    def at_milestone(self) -> bool:
        return bool(self.state["examples_drawn"] == self.state["examples_due"])

    def is_finished(self, step: Step[RftSettings]) -> bool:
        return 0 < step.recipe.steps <= step.number or step.settings.is_over(self.state)

    async def step(self, step: Step[RftSettings]) -> StepOutput:
        recipe, settings, state = step.recipe, step.settings, self.state
        output = await self._begin_round(step) if self.at_milestone else StepOutput({}, [])
        steps_done = step.number - state["first_step"]
        start = state["examples_drawn"]
        round_steps = steps_done + math.ceil((state["examples_due"] - start) / recipe.train.batch_size)
        self._announce_training(step, round_steps)

        state["examples_drawn"] = min(start + recipe.train.batch_size, state["examples_due"])
        seed = recipe.seed if recipe.data.shuffle else None
        examples = rounds.read(self.folder, state["round"]).draw(start, state["examples_drawn"] - start, seed)
        lr = learning_rate(recipe.train, steps_done + 1, round_steps)
        dpo_beta = settings.beta if settings.method == "dpo" else None
        trained = await train_on_examples(self.runtime, examples, lr, dpo_beta)
        return replace(output, metrics=output.metrics | trained.metrics | {"round": state["round"]})

    async def evaluate(self, step: Step[RftSettings], prompts: Sequence[Prompt]) -> StepOutput:
        output = await super().evaluate(step, prompts)
        best = self.state["best_score"]
        competes = self.at_milestone and step.settings.continue_from == "best"
        if competes and output.score is not None and (best is None or output.score >= best):
            self.state["best_score"] = output.score
            await self.runtime.weights.update_ema("best")
        return output

    def _announce_training(self, step: Step[RftSettings], round_steps: int) -> None:
        """Estimate the run's length as if the later rounds were as long as this round."""
        number, first_step = self.state["round"], self.state["first_step"]
        rounds_left = max(0, step.settings.rounds - number) + 1
        steps = first_step - 1 + round_steps * rounds_left
        steps = min(steps, step.recipe.steps or steps)
        self.runtime.progress.announce(Round(first_step, number, step.settings.rounds, "train", steps))

    async def _begin_round(self, step: Step[RftSettings]) -> StepOutput:
        settings, weights = step.settings, self.runtime.weights
        number = self.state["round"] + 1
        self.runtime.progress.announce(Round(step.number, number, settings.rounds, "sample"))
        if settings.continue_from == "best":
            await weights.reset("best")
        output = await self._sample_and_select(step, number)
        await weights.reset("first" if settings.continue_from == "first" else None)
        if settings.method == "dpo":
            await weights.update_ema("reference")
        due = math.ceil(round(settings.epochs_per_round * output.metrics["selection/examples"], 9))
        self.state.update(round=number, first_step=step.number, examples_drawn=0, examples_due=max(1, due))
        return output

    async def _sample_and_select(self, step: Step[RftSettings], number: int) -> StepOutput:
        recipe, settings = step.recipe, step.settings
        cache = SampleCache(Path(settings.cache or self.folder.rounds / "cache"), self.folder, recipe)
        sampler = CachedSampler(self.runtime, recipe, cache, number, step.number)
        selector = Selector(settings, number)
        prompts = self.next_prompts(recipe, settings.prompts_per_round or len(self.prompts))
        stats = RolloutStats()
        recorded: Groups = []
        prompts_used = 0
        batches = sampler.batches(prompts, with_originals=settings.original_replies == "compete")
        with rounds.writing(self.folder, number) as writer:
            async with aclosing(batches):
                async for groups in batches:
                    stats.add([group[: recipe.rollout.samples_per_prompt] for group in groups])
                    for group in groups:
                        if "selected" in self._select(step, selector, group):
                            prompts_used += 1
                        writer.add(group)
                        if len(recorded) * len(group) < MAX_SAMPLES_SHOWN:
                            recorded.append(group)

        counts = {name: selector.verdicts[name] for name in VERDICTS}
        counts |= {"prompts": prompts_used, "examples": writer.count, "cached": sampler.cache_hits}
        metrics = stats.metrics | self.epoch_metric
        metrics |= {f"selection/{name}": count for name, count in counts.items()}
        output = StepOutput(metrics, recorded, errors=stats.errors)
        if not prompts_used:
            raise StepFailed(f"round {number}", *selector.explain_empty_selection(), output)
        return output

    def _select(self, step: Step[RftSettings], selector: Selector, group: list[Rollout]) -> list[str]:
        """Mark each completion with its verdict. With `mix`, also append the row's own completion."""
        process_reward = step.settings.process_reward_name(step.recipe)
        selector.mark = pass_mark(step.recipe, process_reward, group[0].prompt.origin.sources)
        verdicts = selector([_candidate(step, selector.mark, rollout) for rollout in group])
        for rollout, verdict in zip(group, verdicts, strict=True):
            rollout.selection = verdict
        if step.settings.original_replies == "mix":
            prompt = group[0].prompt
            original = trajectory_from_data(self.runtime.chat, prompt.episodes[0], group[0].trajectory.key)
            group.append(Rollout(prompt, original, Score(None), selection="selected"))
        return verdicts


def _candidate(step: Step[RftSettings], mark: PassMark | None, rollout: Rollout) -> Candidate:
    parts, trajectory = rollout.score.parts, rollout.trajectory
    process_reward = step.settings.process_reward_name(step.recipe)
    rewards = zip(step.recipe.reward_names, step.recipe.reward, strict=True)
    terms = [
        reward.weight * parts.get(name, 0.0)
        for name, reward in rewards
        if name != process_reward and covers(reward, rollout.prompt.origin.sources)
    ]
    return Candidate(
        trajectory.text,
        outcome=sum(terms) if terms else None,
        process=parts.get(process_reward or ""),
        failed=bool(rollout.score.error) or rollout.score.unscored,
        sampled=trajectory.finish != "data",
        truncated=trajectory.finish in TRUNCATED_FINISHES,
        deciding=parts.get(mark.reward) if mark else None,
    )
