"""Rejection-sampling fine-tuning: rounds of sample, score, select, train and evaluate.

A step is one update. The first of a round does the sampling and selecting too.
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
from rlctl.engine.algorithms.rft.candidates import Candidates
from rlctl.engine.algorithms.rft.sample_cache import SampleCache
from rlctl.engine.algorithms.rft.selection import VERDICTS, Candidate, Selector
from rlctl.engine.algorithms.rollouts import RolloutStats
from rlctl.engine.algorithms.schedule import learning_rate
from rlctl.engine.algorithms.step import Step, StepFailed, StepOutput
from rlctl.engine.algorithms.success import PassMark, pass_mark
from rlctl.engine.algorithms.supervised import train_on_examples, trajectory_from_data
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.types import Score
from rlctl.run.events import CUT_SHORT, MOST_SHOWN, Round
from rlctl.run.folder import RunFolder


class Rft(Algorithm[RftSettings]):
    def __init__(self, folder: RunFolder, recipe: Recipe, runtime: Runtime) -> None:
        super().__init__(folder, recipe, runtime)
        self.state |= {
            "round": 0,
            "first_step": 1,
            "examples_drawn": 0,
            "examples_due": 0,
            "best_score": None,
        }

    @property
    def at_milestone(self) -> bool:
        return bool(self.state["examples_drawn"] == self.state["examples_due"])

    def is_finished(self, step: Step[RftSettings]) -> bool:
        capped = 0 < step.recipe.steps <= step.number
        return capped or step.settings.is_over(self.state)

    async def step(self, step: Step[RftSettings]) -> StepOutput:
        recipe = step.recipe
        settings, state, size = step.settings, self.state, recipe.train.batch_size
        outcome = await self._begin_round(step) if self.at_milestone else StepOutput({}, [])
        number, first, start = state["round"], state["first_step"], state["examples_drawn"]
        length = step.number - first + math.ceil((state["examples_due"] - start) / size)
        steps = first - 1 + length * (max(0, settings.rounds - number) + 1)
        self.runtime.progress.announce(
            Round(first, number, settings.rounds, "train", min(steps, recipe.steps or steps))
        )

        state["examples_drawn"] = min(start + size, state["examples_due"])
        order = recipe.seed if recipe.data.shuffle else None
        batch = rounds.read(self.folder, number).draw(start, state["examples_drawn"] - start, order)
        beta = settings.beta if settings.method == "dpo" else None
        learnt = await train_on_examples(
            self.runtime, batch, learning_rate(recipe.train, step.number - first + 1, length), beta
        )
        return replace(outcome, metrics=outcome.metrics | learnt.metrics | {"round": number})

    async def evaluate(self, step: Step[RftSettings], prompts: Sequence[Prompt]) -> StepOutput:
        outcome, best = await super().evaluate(step, prompts), self.state["best_score"]
        competes = self.at_milestone and step.settings.continue_from == "best"
        if competes and outcome.score is not None and (best is None or outcome.score >= best):
            self.state["best_score"] = outcome.score
            await self.runtime.weights.update_ema("best")
        return outcome

    async def _begin_round(self, step: Step[RftSettings]) -> StepOutput:
        recipe = step.recipe
        settings, number = step.settings, self.state["round"] + 1
        self.runtime.progress.announce(Round(step.number, number, settings.rounds, "sample"))
        if settings.continue_from == "best":
            await self.runtime.weights.reset("best")
        outcome = await self._select(step, number)
        await self.runtime.weights.reset("first" if settings.continue_from == "first" else None)
        if settings.method == "dpo":
            await self.runtime.weights.update_ema("reference")
        due = math.ceil(round(settings.epochs_per_round * outcome.metrics["selection/examples"], 9))
        self.state |= {
            "round": number,
            "first_step": step.number,
            "examples_drawn": 0,
            "examples_due": max(1, due),
        }
        return outcome

    async def _select(self, step: Step[RftSettings], number: int) -> StepOutput:
        recipe = step.recipe
        settings, tally, shown = step.settings, RolloutStats(), Groups()
        cache = SampleCache(Path(settings.cache or self.folder.rounds / "cache"), self.folder, recipe)
        candidates, mark = Candidates(self.runtime, recipe, cache, number, step.number), pass_mark(recipe)
        select = Selector(settings, number, mark)
        prompts = self.next_prompts(recipe, settings.prompts_per_round or len(self.prompts))
        samples, used = recipe.rollout.samples_per_prompt, 0
        batches = candidates.batches(prompts, with_originals=settings.original_replies == "compete")
        with rounds.writing(self.folder, number) as selection:
            async with aclosing(batches):
                async for groups in batches:
                    tally.add([group[:samples] for group in groups])
                    for group in groups:
                        verdicts = select([_candidate(step, mark, rollout) for rollout in group])
                        for one, verdict in zip(group, verdicts, strict=True):
                            one.selection = verdict
                        if settings.original_replies == "mix":
                            own = trajectory_from_data(
                                self.runtime.chat, group[0].prompt.episodes[0], group[0].trajectory.key
                            )
                            group.append(Rollout(group[0].prompt, own, Score(None), selection="selected"))
                        selection.add(_examples(group))
                        used += "selected" in verdicts
                        shown += [group] * (len(shown) * len(group) < MOST_SHOWN)
        counts = {name: select.verdicts[name] for name in VERDICTS}
        counts |= {"prompts": used, "examples": selection.count, "cached": candidates.cached}
        metrics = (
            tally.metrics | self.epoch_metric | {f"selection/{name}": count for name, count in counts.items()}
        )
        outcome = StepOutput(metrics, shown, errors=tally.errors)
        if not used:
            raise StepFailed(f"round {number}", *select.why_nothing(), outcome)
        return outcome


def _candidate(step: Step[RftSettings], mark: PassMark | None, rollout: Rollout) -> Candidate:
    recipe = step.recipe
    parts, process, trajectory = (
        rollout.score.parts,
        step.settings.process_reward_name(recipe),
        rollout.trajectory,
    )
    rewards = zip(recipe.reward_names, recipe.reward, strict=True)
    terms = [reward.weight * parts.get(name, 0.0) for name, reward in rewards if name != process]
    return Candidate(
        trajectory.text,
        outcome=sum(terms) if terms else None,
        process=parts.get(process or ""),
        failed=bool(rollout.score.error),
        sampled=trajectory.finish != "data",
        truncated=trajectory.finish in CUT_SHORT,
        deciding=parts.get(mark.reward) if mark else None,
    )


def _examples(group: list[Rollout]) -> list[rounds.Example]:
    rejected = [one.trajectory for one in group if one.selection == "rejected"]
    selected = [one for one in group if one.selection == "selected"]
    return [rounds.Example(one.prompt, [one.trajectory, *rejected], one.score) for one in selected]
