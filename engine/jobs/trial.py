"""Trying a copy of the user's code on one row: it is loaded, and the row's own answer is rewarded."""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.tools.toolbox import Broken, Kit, Toolbox
from rlctl.rewards.types import RewardInput, RewardOutput, Score, answer_text
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan


class Trial(NamedTuple):
    score: Score
    schemas: list[dict[str, Any]]
    sandbox: str


def try_code(recipe: Recipe, code: Path, case: RewardInput | None) -> Trial:
    """Reward models are too large to load for this, and count as 0. Self-play may have no row."""

    if recipe.plugin.path:
        from rlctl.engine.algorithms.plugins.trial import try_plugin  # it brings in torch

        try_plugin(recipe.plugin, code, recipe.rollout.samples_per_prompt)

    async def untried(name: str, case: RewardInput) -> RewardOutput:
        return RewardOutput(0.0, {})

    async def trial() -> Trial:
        async with (
            RewardPool(recipe, code, models=untried) as pool,
            Toolbox(recipe, code, pool.sandbox) as box,
        ):
            score = Score(None)
            if case:
                answer = case.truth.ground_truth
                tried = case._replace(
                    response="A reply." if answer is None else answer_text(answer), tokens=1
                )
                await _try_the_environment(box, tried)
                score = await pool.try_on(tried)
            return Trial(score, box.schemas, pool.sandbox.blocking.name * recipe.needs_sandbox)

    return asyncio.run(trial())


async def _try_the_environment(box: Toolbox, case: RewardInput) -> None:
    if box.environment:
        with closing(Kit(box, case.truth)) as kit:
            try:
                await kit.reset(0)
                await kit.step(case.response)
                await kit.finish()
            except Broken as error:
                raise box.environment.refusal(f"it failed on the first row: {error}") from None


def rewarded_split(recipe: Recipe) -> str:
    only_there = (
        recipe.algorithm.is_supervised or recipe.algorithm.makes_own_prompts or not recipe.algorithm.trains
    )
    return "eval" if recipe.data.eval and only_there else "train"


def first_stored_case(recipe: Recipe, run: RunFolder) -> RewardInput | None:
    prompt = next(iter(Prompts(run.prompts(rewarded_split(recipe)))), None)
    return RewardInput("", prompt.truth, messages=prompt.messages) if prompt else None


def run(folder: str, code: str) -> None:
    """Try mended code for a run that has been checked before."""
    recipe = Plan.read((run := RunFolder(Path(folder))).plan).recipe
    try_code(recipe, Path(code), first_stored_case(recipe, run))
